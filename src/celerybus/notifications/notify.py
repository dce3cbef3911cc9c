"""Notifications on their way into the log, and back out of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Required, TypedDict

from pydantic import BaseModel
from sqlalchemy import Connection

from celerybus.engine.handler import Registry
from celerybus.model import payloads, tracing
from celerybus.model.checking import count, flag, refuse_unknown
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.names import Key, checked_key, checked_name, digest, new_id
from celerybus.model.payloads.trip import as_fields
from celerybus.model.priorities import checked_priority
from celerybus.notifications.notification import STATUSES, Attachment, Notification
from celerybus.origins import Origin, Source, id_of
from celerybus.store import first_release, handlers, naming, notifications
from celerybus.store.tables import Kind
from celerybus.store.wake_ups import Lane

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
    once: bool
    once_per: Duration | None
    expires_in: Duration | None
    priority: int | None
    idempotency_key: Key | None


class NotificationFilters(TypedDict, total=False):
    resource_id: Key | None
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
        data, sealed = _contents(given.get("data", {}), given.get("attachments", ()))
        what = (channel, template, _same_person(recipient), resource_id)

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
        self._ordinal = origin.ordinal(what, digest(sealed or data)) if origin.scope and not self._given_key else None

        self._channel = registry.get(Kind.CHANNEL, channel)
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
            sealed=sealed,
            once_per=once_per,
            expires_in=seconds(given["expires_in"], "expires_in", positive=True) if "expires_in" in given else None,
        )

    def foreseen(self) -> None:
        return None

    def to(self, connection: Connection) -> tuple[None, Lane | None]:
        handler_id = self._channel_id(connection)
        past, new = self._origin.past(connection, handler_id), self._new._replace(handler_id=handler_id)
        if past.trail and self._ordinal is not None:
            makings = list(product(past.names, {source.scope for source in past.sources}))
            for lineage, key in first_release.notifications_on(connection, past.trail, new.template, new.resource_id):
                if any(self._keys(name, Source(lineage, "", scope)).replay_key == key for name, scope in makings):
                    return None, None
        keys, *earlier = (self._keys(*each) for each in product(past.names, past.sources))
        return None, notifications.insert(connection, new, keys, earlier)

    def _keys(self, channel: str, source: Source) -> notifications.Keys:
        what = (channel, *self._about)
        replay_key = ordinal_key = None
        if self._given_key:
            replay_key = ordinal_key = digest(what, self._given_key)
        elif self._ordinal is not None:
            replay_key = digest(source.lineage, source.scope, what, self._ordinal)
            ordinal_key = digest(source.ordinal_lineage, source.scope, what, self._ordinal)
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


def _contents(data: object, attachments: Any) -> tuple[str, str | None]:
    if not isinstance(data, Mapping | BaseModel):
        raise BusError(f"A notification's data must be a mapping or a model, not {type(data).__name__}.")
    if not isinstance(attachments, list | tuple) or not all(
        isinstance(each, Attachment) and isinstance(each.content, bytes) for each in attachments
    ):
        raise BusError("attachments must be a list of Attachment(filename, content), with bytes for content.")
    whole = as_fields(data, "The notification's data", with_computed=True)
    masked = payloads.masked(whole)
    if masked == whole and not attachments:
        return whole, None
    return (
        masked,
        f"[{whole},{payloads.encode(list(attachments), 'The attached content', limit=MAX_ATTACHED_BYTES)}]",
    )


def from_row(row: Any, *, unsealed: bool = False) -> Notification:
    data, attachments = payloads.decode(row.sealed) if unsealed and row.sealed else (payloads.decode(row.data), ())
    return Notification(
        id=row.id,
        to=row.recipient,
        channel=row.channel,
        template=row.template,
        data=data,
        attachments=tuple(Attachment(**each) for each in attachments),
        created_at=row.created_at,
        resource_id=row.resource_id,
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
