"""Storing schedules, and moving them on from tick to tick."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, Integer, Row, bindparam, case, delete, exc, func, null, select, update

from celerybus.store.backends.statements import Statement, spelt, upserting
from celerybus.store.processes import LEASE
from celerybus.store.sql import Moment, among, bytes_of, now
from celerybus.store.tables import processes, schedules

s = schedules.c

ACTIVE = s.paused_at.is_(None)


class NewSchedule(NamedTuple):
    name: str
    timetable: str
    catch_up: str
    event_name: str
    payload: str
    unset: str | None
    metadata: str | None
    priority: int
    priority_given: bool


class Move(NamedTuple):
    """Where a schedule stands once a beat has dealt with it."""

    seq: int
    ticks_after: datetime
    next_tick: datetime
    due_at: datetime
    last_tick: datetime | None


def _replacing(insert: Any) -> Any:
    new = insert.excluded
    is_same = s.timetable == new.timetable
    is_shared = s.next_tick == bindparam("latest_tick", type_=Moment)  # it is due by both timetables
    owes_shared_tick = is_shared & (s.ticks_after < s.next_tick)
    next_tick = case((is_same | owes_shared_tick, s.next_tick), else_=new.next_tick)
    ticks_after = case(
        (is_same, s.ticks_after),
        (owes_shared_tick, bindparam("before_latest_tick", type_=Moment)),
        (s.ticks_after > new.ticks_after, s.ticks_after),  # a beat has emitted a tick since the caller read the time
        else_=new.ticks_after,
    )
    was_put_off = s.error.is_not(None) & (next_tick < new.created_at)  # which is no lateness of a beat's
    due_at = case((was_put_off, new.created_at), else_=next_tick)
    replaced = {name: new[name] for name in NewSchedule._fields if name != "name"}
    moved = {"ticks_after": ticks_after, "next_tick": next_tick, "due_at": due_at, "error": null()}
    return insert.on_conflict_do_update(index_elements=["name"], set_=replaced | moved)


_PUT = upserting(schedules, _replacing, (*NewSchedule._fields, "created_at", "ticks_after", "next_tick", "due_at"))
_NOW = select(now())


def current_time(connection: Connection) -> datetime:
    return connection.execute(_NOW).scalar_one()


def put(connection: Connection, new: NewSchedule, at: datetime, latest_tick: datetime, next_tick: datetime) -> None:
    """The two ticks are those of the new timetable around `at`. One that is replaced keeps its pause."""
    times = {"created_at": at, "ticks_after": at, "next_tick": next_tick, "due_at": next_tick}
    times |= {"latest_tick": latest_tick, "before_latest_tick": latest_tick - timedelta.resolution}
    try:
        _PUT.count(connection, **new._asdict(), **times)
    except exc.StatementError as error:
        error.hide_parameters = True  # a payload may hold a secret
        raise


def remove(connection: Connection, name: str) -> bool:
    return bool(connection.execute(delete(schedules).where(s.name == name).returning(s.seq)).all())


_FIRST_DUE = select(now(), select(s.due_at).where(ACTIVE).order_by(s.due_at).limit(1).scalar_subquery())


def first_due(connection: Connection) -> tuple[datetime, datetime | None]:
    """The database's time, and when the first schedule is due. It is all that an idle beat asks."""
    at, due_at = connection.execute(_FIRST_DUE).one()
    return at, due_at


_LOCK_DUE = Statement(
    select(s.seq, bytes_of(s.payload) + func.coalesce(bytes_of(s.metadata), 0))
    .where(ACTIVE, s.due_at <= bindparam("at", type_=Moment))
    .order_by(s.due_at)
    .limit(bindparam("most", type_=Integer))
    .with_for_update(skip_locked=True)
)
_LOAD = select(schedules).where(among(s.seq, "seqs"))


def lock_due(connection: Connection, at: datetime, most: int) -> dict[int, int]:
    """The bytes of each one's event, by `seq`, longest due first. Those that others have locked are passed over."""
    return dict(_LOCK_DUE.rows(connection, at=at, most=most))


def load(connection: Connection, seqs: Collection[int]) -> dict[int, Row[*tuple[Any, ...]]]:
    return {row.seq: row for row in connection.execute(_LOAD, {"seqs": list(seqs)})}


def everything(connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
    return connection.execute(select(schedules).order_by(s.seq)).all()


_MOVED_TIMES = ", ".join(
    f"{name} = {{from_seconds(CAST({{item({at})}} AS float))}}" for at, name in enumerate(Move._fields) if at
)
_MOVE = spelt(
    f"UPDATE bus_schedules SET {_MOVED_TIMES}, error = NULL "
    "FROM {arrays(:moves)} WHERE seq = CAST({item(0)} AS bigint)"
)


def move(connection: Connection, moves: Sequence[Move]) -> None:
    rows = [[seq, *(moment and moment.timestamp() for moment in moments)] for seq, *moments in moves]
    _MOVE.send(connection, moves=to_json(rows).decode())


def put_off(connection: Connection, seqs: Collection[int], error: str, seconds: float) -> None:
    """They keep their places in their timetables."""
    connection.execute(update(schedules).where(among(s.seq, seqs)).values(error=error, due_at=now(seconds)))


def pass_over_missed(connection: Connection, at: datetime) -> None:
    connection.execute(update(schedules).where(s.next_tick <= at).values(ticks_after=at))


def beats_up_since(connection: Connection) -> datetime | None:
    """When the oldest of the live beats started."""
    p = processes.c
    since: datetime | None = connection.scalar(
        select(func.min(p.started_at)).where(p.role == "beat", p.seen_at > now(-LEASE))
    )
    return since
