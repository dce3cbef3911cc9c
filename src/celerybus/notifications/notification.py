"""A notification, as a channel receives it and as the log shows it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from pydantic import SecretStr

STATUSES = ("pending", "sending", "sent", "failed", "skipped", "expired", "discarded")


@dataclass(frozen=True, slots=True)
class Attachment:
    filename: str
    content: bytes = field(repr=False)
    content_type: str | None = None  # guessed from the filename when not given


@dataclass(frozen=True, slots=True, kw_only=True)
class Notification:
    id: str
    to: str
    channel: str
    template: str
    data: Mapping[str, Any]  # a SecretStr is whole for the channel, and masked in the log
    created_at: datetime
    attachments: tuple[Attachment, ...] = ()
    resource_id: str | None = None
    tenant: str | None = None  # on whose behalf it is sent
    locale: str | None = None  # spelt as in "de-CH"
    sender: str | None = None
    reply_to: str | None = None
    cc: tuple[str, ...] = ()
    bcc: tuple[str, ...] = ()
    headers: Mapping[str, str | SecretStr] = field(default_factory=dict)
    refused: tuple[str, ...] = ()  # each of cc and bcc that the mail went without, and the server's reply
    event_id: str | None = None
    status: str = "pending"  # one of STATUSES
    attempts: int = 0
    doubtful: bool = False  # an attempt was cut short while the provider had it
    error: str | None = None
    provider_id: str | None = None
    sent_at: datetime | None = None

    @property
    def idempotency_key(self) -> str:
        """For the provider: the same on every attempt."""
        return self.id


class Accepted(str):
    """A provider's id, for a channel to return when the provider took the notification for only some recipients."""

    refused: tuple[str, ...]

    def __new__(cls, provider_id: str, refused: Iterable[str] = ()) -> Self:
        accepted = super().__new__(cls, provider_id)
        accepted.refused = tuple(refused)
        return accepted
