"""A channel as a handler."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from celerybus.context import Context
from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.engine.functions import check_signature, is_async
from celerybus.engine.handler import Handler
from celerybus.model import payloads
from celerybus.model.causes import Cause
from celerybus.model.names import MAX_KEY, storable
from celerybus.model.options import Common, LimitedOptions
from celerybus.model.outcomes import Skip
from celerybus.notifications.notification import Accepted
from celerybus.notifications.notify import from_row
from celerybus.store import notifications
from celerybus.store.progress import EXPIRED
from celerybus.store.tables import Kind

log = logging.getLogger("celerybus")


class Sender(Handler):
    kind = Kind.CHANNEL
    records_each = True

    def __init__(
        self, name: str, channel: Callable[..., Any], declared: Declarations, options: Mapping[str, Any]
    ) -> None:
        super().__init__(channel, _with_defaults_of(channel, name, options))
        check_signature(channel, str(self), "notification")
        self._declared = declared
        self.takes_envelope: bool = getattr(channel, "takes_envelope", True)

    def load(self, connection: Connection, subjects: list[int]) -> Sequence[Sequence[Any]]:
        return notifications.load(connection, subjects)

    def identify(self, work: Any) -> dict[str, str | None]:
        return {"event_id": work.causation_id, "notification_id": work.id}

    def cause_of(self, work: Any) -> Cause:
        """What the channel does for one notification is no repeat of what it did for another."""
        return replace(Cause.load(work.cause), lineage=work.id, ancestry=[])

    def stored_texts(self, work: Any) -> Iterator[str]:
        yield work.sealed or ""

    def run(self, attempt: Attempt) -> None:
        notification = from_row(attempt.work, unsealed=True)
        # "Sending" is committed first, so that a crash while the provider has it leaves a trace.
        begun = attempt.commit_alone(lambda connection: notifications.begin_sending(connection, attempt.subject))
        if not begun:
            raise Skip(EXPIRED)
        sending = replace(
            notification, status="sending", attempts=notification.attempts + 1, doubtful=begun[0].doubtful
        )
        provider_id = Context(attempt, self._declared)._call(self.function, sending)
        attempt.doubtful = True  # should it fail from here on, the provider has it all the same
        attempt.detail = None if provider_id is None else storable(str(provider_id))[:MAX_KEY]
        if isinstance(provider_id, Accepted) and provider_id.refused:
            _note_refusals(attempt, provider_id.refused)


def _note_refusals(attempt: Attempt, refused: Sequence[str]) -> None:
    work = attempt.work
    log.warning("The notification %s was sent without %d of its copies, which were refused.", work.id, len(refused))
    if work.envelope and attempt.transaction is None:
        noted = payloads.encode(payloads.decode(work.envelope) | {"refused": list(refused)})
        with suppress(Exception):  # to fail now would send it again
            attempt.commit_alone(lambda on: notifications.replace_envelope(on, attempt.subject, work.envelope, noted))


def _with_defaults_of(channel: Any, name: str, given: Mapping[str, Any]) -> Common:
    usual = {} if is_async(channel) or not hasattr(type(channel), "default_options") else dict(channel.default_options)
    if "partition" in given and given["partition"] is None:
        usual.pop("partition_concurrency", None)
    known = LimitedOptions.__annotations__.keys() - {"name"}
    options = Common.of(Kind.CHANNEL, name, {**usual, **given}, known)
    if not (usual.get("partition_concurrency") and usual.get("threads")):
        return options
    # A partition keeps its usual share of the sends at once, or with fewer of those one that hangs would hold them all.
    at_once = min(filter(None, (options.threads, options.flow.concurrency)), default=1)
    usual["partition_concurrency"] = max(1, usual["partition_concurrency"] * at_once // usual["threads"])
    return Common.of(Kind.CHANNEL, name, {**usual, **given}, known)
