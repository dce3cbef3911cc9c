"""The partitions that have deliveries waiting for their turns."""

from collections.abc import Sequence

from sqlalchemy import Connection, Integer, bindparam, func, select

from celerybus.store.deliveries import d
from celerybus.store.operating.paging import AnyRow
from celerybus.store.partitions.turns import behind, t
from celerybus.store.sql import now_in_seconds, seconds_since

_CAP = bindparam("cap", type_=Integer)
_OF_HANDLER = t.handler_id == bindparam("handler")

_largest = select(t.id, t.partition_id, t.waiting, t.due_at).where(_OF_HANDLER).order_by(t.waiting.desc())
_c = _largest.limit(_CAP).subquery().c
_TURNS = select(
    _c.id,
    _c.partition_id,
    _c.waiting,
    (_c.due_at - now_in_seconds()).label("due_in"),
    behind(_c.id, seconds_since(d.due_at)).limit(1).scalar_subquery().label("waited"),
)
_behind = behind(bindparam("turn"), d.subject).limit(_CAP).subquery().c
_COUNT = select(func.count(), func.min(_behind.subject))
_FIRST_DUE_IN = select(func.min(t.due_at) - now_in_seconds()).where(_OF_HANDLER)


def turns_of(connection: Connection, handler_id: int, cap: int) -> Sequence[AnyRow]:
    """The largest, each with how long its first delivery has `waited`."""
    return [row for row in connection.execute(_TURNS, {"handler": handler_id, "cap": cap}) if row.waited is not None]


def count_behind(connection: Connection, handler_id: int, turn_id: int, cap: int) -> tuple[int, int | None]:
    """How many deliveries wait for a turn, up to `cap`, and the subject of one."""
    number, subject = connection.execute(_COUNT, {"handler": handler_id, "turn": turn_id, "cap": cap}).one()
    return number, subject


def first_due_in(connection: Connection, handler_id: int) -> float | None:
    """The seconds until the handler's first turn is due. They are negative if it is overdue."""
    seconds: float | None = connection.scalar(_FIRST_DUE_IN, {"handler": handler_id})
    return seconds
