"""What an earlier pass of a handler emitted and sent, for a replay to compare itself with."""

from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import Connection, bindparam, case, select, union_all, update

from celerybus.model.erased import ERASED
from celerybus.store.backends.statements import Statement
from celerybus.store.sql import constant, one_of
from celerybus.store.tables import events, notifications

e, n = events.c, notifications.c

_READABLE = case((e.payload == constant(ERASED), constant("{}")), else_=e.payload).label("payload")
_EVENTS = Statement(select(e.lineage, _READABLE).where(one_of(e.lineage, "among")))
_NOTIFICATIONS = Statement(
    union_all(*(select(key.label("key"), n.data).where(one_of(key, "among")) for key in (n.replay_key, n.ordinal_key)))
)
_MOVE = update(events).where(e.id == bindparam("this"))


def payloads(connection: Connection, lineages: Collection[str]) -> Iterator[Any]:
    """Each event's ordinal lineage and payload."""
    return iter(_EVENTS.rows(connection, among=list(lineages)))


def notification_data(connection: Connection, keys: Collection[str]) -> Iterator[Any]:
    """Each of these keys that a notification has, with its data."""
    return iter(_NOTIFICATIONS.rows(connection, among=list(keys)))


def move_event(connection: Connection, event_id: str, lineage: str, cause: str) -> None:
    connection.execute(_MOVE, {"this": event_id, "lineage": lineage, "cause": cause})
