"""A notification, as a channel receives it and as the log shows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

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
