"""Notifications on their way into the log, and back out of it."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC
from functools import partial
from itertools import product
from typing import Any, Required, TypedDict

from pydantic import BaseModel, SecretStr
from sqlalchemy import Connection

from celerybus.engine.handler import Registry
from celerybus.model import payloads, tracing
from celerybus.model.checking import count, flag, refuse_unknown
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.locales import checked_locale
from celerybus.model.matching import Likenesses, Match
from celerybus.model.names import Key, checked_key, checked_name, digest, new_id
from celerybus.model.payloads import identity
from celerybus.model.payloads.trip import as_fields
from celerybus.model.priorities import checked_priority
from celerybus.notifications.envelope import checked_envelope, not_for_this_channel
from celerybus.notifications.notification import STATUSES, Attachment, Notification
from celerybus.origins import Origin, Past, Source, id_of
from celerybus.store import earlier, first_release, handlers, naming, notifications
from celerybus.store.tables import Kind
from celerybus.store.wake_ups import Lane

log = logging.getLogger("celerybus")

MAX_ATTACHED_BYTES = 40 * 1024 * 1024  # as stored: a third more than the files

# Strict, because a chat handle or a list of addresses that was taken for one mailbox would stop another's mail.
_ADDRESS = r'[^\s@<>,;:"/]+@[\w-]+(?:\.[\w-]+)+'
_MAILBOX = re.compile(rf'(?P<bare>{_ADDRESS})|(?:"[^"]*"\s*|[^@<>"]*)<(?P<named>{_ADDRESS})>')


class NotifyOptions(TypedDict, total=False):
    to: Required[str]
    channel: Required[str]
    template: Required[str]
    data: Mapping[str, Any] | BaseModel | None
    attachments: Sequence[Attachment]
    resource_id: Key | None
    tenant: Key | None
    locale: str | None
    sender: str | None
    reply_to: str | None
    cc: str | Sequence[str] | None
    bcc: str | Sequence[str] | None
    headers: Mapping[str, str | SecretStr] | None
    once: bool
    once_per: Duration | None
    expires_in: Duration | None
    priority: int | None
    idempotency_key: Key | None


class NotificationFilters(TypedDict, total=False):
    resource_id: Key | None
    tenant: Key | None
    template: str | None
    to: str | None
    channel: str | None
    status: str | None
    event_id: str | None
    limit: int | None


class Notice:
    def __init__(self, registry: Registry, options: Mapping[str, Any], origin: Origin | None) -> None:
        refuse_unknown(options, NotifyOptions.__annotations__, "an option of notify")
        given = {name: value for name, value in options.items() if value is not None}
        if missing := sorted(NotifyOptions.__required_keys__ - given.keys()):
            raise BusError(f"notify needs {' and '.join(f'{name}=' for name in missing)}.")
        origin = origin or Origin()
        self._registry = registry
        channel, template = (
            checked_name(given["channel"], "channel"),
            checked_name(given["template"], "template"),
        )
        recipient = _recipient(given["to"])
        resource_id = checked_key(given["resource_id"], "resource_id") if "resource_id" in given else None
        tenant = checked_key(given["tenant"], "tenant") if "tenant" in given else None
        locale, envelope = checked_locale(given.get("locale")), checked_envelope(given)
        data, parts = _contents(given.get("data", {}), given.get("attachments", ()), envelope.get("headers", {}))
        shown_envelope = payloads.masked(payloads.encode(envelope, "The headers")) if envelope else None
        # Stored keys are digests of this, so without a tenant it must stay as it is.
        what = (channel, template, _same_person(recipient), resource_id, *([tenant] if tenant else []))

        once = flag(given.get("once", False), "once")
        once_per = seconds(given["once_per"], "once_per", positive=True) if "once_per" in given else None
        if once and once_per:
            raise BusError("Give either once=True or once_per=, not both.")
        if once and resource_id is None:
            raise BusError("once=True needs a resource_id, or the recipient could never get this template again.")
        self._origin, self._about, self._is_once = origin, what[1:], bool(once or once_per)
        self._given_key = (
            checked_key(given["idempotency_key"], "idempotency_key") if "idempotency_key" in given else None
        )
        self._content = (
            digest(what, _sealed(parts) or data, locale, shown_envelope) if origin.scope and not self._given_key else ""
        )

        self._channel = registry.get(Kind.CHANNEL, channel)
        if envelope and not getattr(self._channel, "takes_envelope", True):
            raise BusError(not_for_this_channel(channel, envelope))
        inherited = (self._channel and self._channel.options.priority) or origin.priority
        self._new = notifications.NewNotification(
            id=new_id("ntf"),
            handler_id=0,
            priority=checked_priority(given.get("priority", inherited)),
            cause=replace(origin.cause, hops=[], handled_as={}, trace=tracing.current()).dump(),
            causation_id=origin.cause.id,
            channel=channel,
            recipient=recipient,
            template=template,
            resource_id=resource_id,
            data=data,
            sealed=_sealed(_unfit_for_first_release(parts) if tenant or locale or envelope else parts),
            once_per=once_per,
            expires_in=seconds(given["expires_in"], "expires_in", positive=True) if "expires_in" in given else None,
            tenant=tenant,
            locale=locale,
            envelope=shown_envelope,
        )

    def answer_without_database(self) -> None:
        return None

    def to(self, connection: Connection) -> tuple[None, Lane | None]:
        handler_id = self._channel_id(connection)
        past = self._origin.past(connection, handler_id)
        turns = self._origin.notice_turns
        if not self._content or self._content in turns:  # the same again has the first one's keys, and is dropped
            return None, self._insert(connection, handler_id, past, turns.get(self._content))
        matcher = self._origin.matcher((handler_id, self._about), partial(self._look_up, connection, past))
        lanes = []
        for match in matcher.add(self, partial(identity.likenesses, self._new.data)):
            turns[match.item._content] = match.turn
            lanes.append(match.item._settle(connection, handler_id, past, match))
        return None, next(filter(None, lanes), None)

    def _look_up(self, connection: Connection, past: Past, turns: range) -> dict[int, list[Likenesses]]:
        by_key = {
            key: turn
            for name, source, turn in product(past.names, past.sources, turns)
            for key in self._keys(name, source, turn)[:2]
            if key
        }
        found: dict[int, list[Likenesses]] = defaultdict(list)
        for key, data in earlier.notification_data(connection, by_key):
            found[by_key[key]].append(identity.likenesses(data))
        return found

    def _settle(self, connection: Connection, handler_id: int, past: Past, match: Match) -> Lane | None:
        new = self._new
        if match.is_repeat:
            if not match.is_exact:
                log.warning(
                    "A notification %s for %s is taken for a replay, though its data differ, unless this call goes "
                    "on to repeat the earlier one exactly. To tell notifications apart, give them a resource_id.",
                    *(new.template, new.causation_id),
                )
            return None
        return self._insert(connection, handler_id, past, match.turn)

    def _is_of_first_release(self, connection: Connection, past: Past, turn: int) -> bool:
        if past.trail is None:
            return False
        found = first_release.notifications_on(connection, past.trail, self._new.template, self._new.resource_id)
        return any(
            self._keys(name, Source(lineage, "", scope), turn).replay_key == key
            for (lineage, key), name, scope in product(found, past.names, past.scopes)
        )

    def _insert(self, connection: Connection, handler_id: int, past: Past, turn: int | None) -> Lane | None:
        if turn is not None and self._is_of_first_release(connection, past, turn):
            return None
        keys, *former = (self._keys(name, source, turn) for name, source in product(past.names, past.sources))
        return notifications.insert(connection, self._new._replace(handler_id=handler_id), keys, former)

    def _keys(self, channel: str, source: Source, turn: int | None) -> notifications.Keys:
        what = (channel, *self._about)
        replay_key = ordinal_key = None
        if self._given_key:
            replay_key = ordinal_key = digest(what, self._given_key)
        elif turn is not None:
            replay_key = digest(source.lineage, source.scope, what, turn)
            ordinal_key = digest(source.ordinal_lineage, source.scope, what, turn)
        return notifications.Keys(replay_key, ordinal_key, digest(what) if self._is_once else None)

    def _channel_id(self, connection: Connection) -> int:
        name = self._new.channel
        if self._channel is not None:
            return id_of(connection, self._registry, self._channel)
        if (recorded := naming.find(connection, Kind.CHANNEL, name)) is not None:
            return recorded
        known = [known for kind, known in handlers.kinds_and_names(connection).values() if kind == Kind.CHANNEL]
        raise BusError(
            f"There is no channel named {name!r}.{did_you_mean(name, known)} "
            "A channel that this process does not import is known once a worker or `migrate` has run."
        )


def _recipient(to: object) -> str:
    recipient = checked_key(to.strip() if isinstance(to, str) else to, "to")
    if len(recipient.splitlines()) > 1:
        raise BusError("to must not hold a line break.")
    return recipient


def _same_person(recipient: str) -> str:
    """`Ada <Ada@Example.com>` and `ada@example.com` are one mailbox."""
    mailbox = _MAILBOX.fullmatch(recipient)
    return (mailbox["named"] or mailbox["bare"]).lower() if mailbox else recipient


def _contents(data: object, attachments: Any, headers: Mapping[str, object]) -> tuple[str, list[str]]:
    """The data as the log shows it, and the parts that are kept only until the send is over: data, files, headers."""
    if not isinstance(data, Mapping | BaseModel):
        raise BusError(f"A notification's data must be a mapping or a model, not {type(data).__name__}.")
    if not isinstance(attachments, list | tuple) or not all(
        isinstance(each, Attachment) and isinstance(each.content, bytes) for each in attachments
    ):
        raise BusError("attachments must be a list of Attachment(filename, content), with bytes for content.")
    whole = as_fields(data, "The notification's data", with_computed=True)
    masked = payloads.masked(whole)
    has_secret_header = any(isinstance(value, SecretStr) for value in headers.values())
    if masked == whole and not attachments and not has_secret_header:
        return whole, []
    sealed = [whole, payloads.encode(list(attachments), "The attached content", limit=MAX_ATTACHED_BYTES)]
    if has_secret_header:
        sealed.append(payloads.encode(headers, "The headers"))
    return masked, sealed


def _unfit_for_first_release(parts: list[str]) -> list[str]:
    """A worker of 0.1.0 would send it with no regard to its tenant, locale or envelope. It fails on a third part."""
    return parts + ["null"] * (3 - len(parts))


def _sealed(parts: list[str]) -> str | None:
    return f"[{','.join(parts)}]" if parts else None


def from_row(row: Any, *, unsealed: bool = False) -> Notification:
    parts = payloads.decode(row.sealed) if unsealed and row.sealed else []
    data, attachments, headers = [*parts, None, None, None][:3]
    envelope = payloads.decode(row.envelope) if row.envelope else {}
    return Notification(
        id=row.id,
        to=row.recipient,
        channel=row.channel,
        template=row.template,
        data=payloads.decode(row.data) if data is None else data,
        attachments=tuple(Attachment(**each) for each in attachments or ()),
        created_at=row.created_at.astimezone(UTC),
        resource_id=row.resource_id,
        tenant=row.tenant,
        locale=row.locale,
        sender=envelope.get("sender"),
        reply_to=envelope.get("reply_to"),
        cc=tuple(envelope.get("cc", ())),
        bcc=tuple(envelope.get("bcc", ())),
        headers=headers or envelope.get("headers", {}),
        refused=tuple(envelope.get("refused", ())),
        event_id=row.causation_id,
        status=row.status,
        attempts=row.attempts,
        doubtful=row.doubtful,
        error=row.error,
        provider_id=row.provider_id,
        sent_at=row.finished_at if row.status == "sent" else None,
    )


def search(connection: Connection, filters: Mapping[str, Any]) -> list[Notification]:
    refuse_unknown(filters, NotificationFilters.__annotations__, "a filter of notifications")
    given = {name: value for name, value in filters.items() if value is not None}
    limit = count(given.pop("limit"), "limit") if "limit" in given else None
    if "status" in given:
        refuse_unknown([str(given["status"])], STATUSES, "a status of a notification")
    if "to" in given:
        given["to"] = _recipient(given["to"])
    columns = {"to": "recipient", "event_id": "causation_id"}
    equal = {columns.get(name, name): checked_key(value, name) for name, value in given.items()}
    return [from_row(row) for row in notifications.search(connection, limit, **equal)]
