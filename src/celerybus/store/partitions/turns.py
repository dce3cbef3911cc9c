"""The queue of turns. Whoever changes it must have the handler's lock."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Integer,
    Select,
    and_,
    bindparam,
    delete,
    literal_column,
    null,
    select,
    union_all,
    update,
)

from celerybus.model.priorities import LEVELS
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.deliveries import PARTITIONED, PAUSED, QUEUE_ORDER, d
from celerybus.store.sql import among, now_in_seconds, seconds_since
from celerybus.store.tables import partition_windows, turns

t, w = turns.c, partition_windows.c

_HANDLER = bindparam("handler", type_=Integer)
_NEVER = 2**62


class Turn(NamedTuple):
    id: int
    level: int
    partition_id: int
    waiting: int
    due_at: float


def waiting_of(handler_id: Any) -> ColumnElement[bool]:
    """The deliveries that wait for a turn. Only their index has `* 1`, so the planner can choose no other."""
    return and_(d.handler_id * literal_column("1") == handler_id, PARTITIONED)


def behind(turn_id: Any, column: Any, handler_id: Any = _HANDLER) -> Select[Any]:
    """A column of the deliveries that wait for a turn, in their order."""
    return select(column).where(waiting_of(handler_id), d.turn_id == turn_id).order_by(*QUEUE_ORDER)


_INTO = "INSERT INTO bus_turns (id, level, partition_id, waiting, position, due_at, handler_id, scheme) "
_OR_ELSE = " WHERE true ON CONFLICT (id) DO UPDATE SET "
_JOIN = spelt(
    _INTO + "SELECT {number(0)}, {number(1)}, {number(2)}, {number(3)}, CAST(:first AS bigint) + {number(4)}, "
    "{to_seconds({now})}, :handler, :scheme FROM {number_rows(:turns)}"
    + _OR_ELSE
    + "waiting = bus_turns.waiting + excluded.waiting, due_at = CASE WHEN bus_turns.due_at > excluded.due_at "
    "AND bus_turns.waiting + excluded.waiting >= CAST(:full AS bigint) THEN excluded.due_at ELSE bus_turns.due_at END"
)
_MOVE = spelt(
    _INTO + "SELECT CAST({item(0)} AS bigint), CAST({item(1)} AS int), CAST({item(2)} AS bigint), "
    "CAST({item(3)} AS bigint), CAST(:first AS bigint) + CAST({item(5)} AS int), CAST({item(4)} AS double precision), "
    ":handler, :scheme FROM {arrays(:turns)}"
    + _OR_ELSE
    + "waiting = excluded.waiting, due_at = excluded.due_at, position = excluded.position"
)
_THESE = among(t.id, "ids")
_IS_EMPTY = behind(t.id, d.subject).limit(1).scalar_subquery().is_(None)
_DROP_EMPTY = Statement(delete(turns).where(_THESE, _IS_EMPTY).returning(t.id))
_REOPEN = Statement(update(turns).where(_THESE, t.due_at > now_in_seconds()).values(due_at=now_in_seconds()))
_SHRINK = Statement(update(turns).where(_THESE).values(waiting=t.waiting - bindparam("by", type_=Integer)))


def _write(statement: Statement, connection: Connection, given: Iterable[Sequence[object]], **more: object) -> None:
    if rows := [(*turn, index) for index, turn in enumerate(given)]:
        first = time.time_ns()  # the database's clock may not have moved since the last claim
        statement.send(connection, turns=to_json(rows).decode(), first=first, **more)


def join(
    connection: Connection, handler_id: int, scheme: int | None, new: Iterable[Sequence[int]], full: int | None
) -> None:
    """Count in new deliveries, given as all of a `Turn` but its time. One that gathers a batch is due at `full`."""
    _write(_JOIN, connection, new, handler=handler_id, scheme=scheme, full=full or _NEVER)


def send_to_back(connection: Connection, handler_id: int, scheme: int | None, served: Sequence[Turn]) -> None:
    _write(_MOVE, connection, served, handler=handler_id, scheme=scheme)


def drop_if_empty(connection: Connection, handler_id: int, ids: Collection[int]) -> Sequence[Any]:
    """The `id` of each that is dropped comes with the next round trip."""
    return _DROP_EMPTY.rows_later(connection, handler=handler_id, ids=list(ids)) if ids else ()


def reopen(connection: Connection, ids: Collection[int]) -> None:
    """Have a claim look at these again, though they were throttled."""
    _REOPEN.send(connection, ids=list(ids))


def count_out(connection: Connection, handler_id: int, turn_ids: Sequence[int]) -> None:
    """For deliveries that have left their turns other than by a claim of those: one id for each."""
    left = Counter(turn_ids)
    for number in set(left.values()):
        _SHRINK.send(connection, ids=[each for each in left if left[each] == number], by=number)
    drop_if_empty(connection, handler_id, left)


def _at(level: int) -> ColumnElement[bool]:
    spelt_out = literal_column(str(int(level)), Integer)
    ours = (t.handler_id == _HANDLER) & (t.scheme == bindparam("scheme", type_=BigInteger))
    return ours & (t.level == spelt_out) & (spelt_out <= bindparam("up_to", type_=Integer)) & ~PAUSED


@cache
def _due(*, has_rate: bool, gathers: bool) -> Statement:
    window = select(w.recent_calls).where(w.partition_id == t.partition_id).scalar_subquery()
    waited = behind(t.id, seconds_since(d.due_at)).limit(1).scalar_subquery()
    first = (
        select(
            t.level,
            t.due_at,
            t.position,
            t.id,
            t.partition_id,
            t.waiting,
            (window if has_rate else null()).label("recent_calls"),
            (waited if gathers else null()).label("waited"),
        )
        .where(t.due_at <= now_in_seconds(), ~among(t.partition_id, "passed_over"))
        .order_by(t.due_at, t.position)
        .limit(bindparam("size", type_=Integer))
    )
    return Statement(union_all(*(select(first.where(_at(level)).subquery()) for level in LEVELS)))


_LATER = select(t.due_at).where(t.due_at > now_in_seconds()).order_by(t.due_at).limit(1)
_CLOCK = Statement(select(now_in_seconds(), *(_LATER.where(_at(level)).scalar_subquery() for level in LEVELS)))


def due(
    connection: Connection,
    lane: Mapping[str, object],
    size: int,
    passed_over: Collection[int],
    *,
    has_rate: bool,
    gathers: bool,
) -> Sequence[Any]:
    """The first `size` turns of each level, but for some partitions. `lane` has `handler`, `scheme` and `up_to`."""
    statement = _due(has_rate=has_rate, gathers=gathers)
    return statement.rows_later(connection, **lane, size=size, passed_over=list(passed_over))


def clock(connection: Connection, lane: Mapping[str, object]) -> Sequence[Any]:
    """One row: the time, and for each level when its next turn falls due."""
    return _CLOCK.rows_later(connection, **lane)
