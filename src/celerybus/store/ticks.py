"""Jobs' ticks."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, bindparam, insert, select, update

from celerybus.model.causes import Cause
from celerybus.model.names import new_id
from celerybus.model.outcomes import Outcome
from celerybus.store import deliveries, locks, settling, tables
from celerybus.store.deliveries import UNCLAIMED, d
from celerybus.store.sql import among, now
from celerybus.store.tables import Kind, handlers, ticks
from celerybus.store.wake_ups import Lane

t = ticks.c

_STANDING = select(handlers.c.id, handlers.c.last_tick, handlers.c.ticks, now().label("now")).where(
    among(handlers.c.id, "ids")
)


def standing(connection: Connection, job_ids: Collection[int]) -> Sequence[Row[*tuple[Any, ...]]]:
    """Each job's last tick and number of ticks, with the database's time."""
    return connection.execute(_STANDING, {"ids": list(job_ids)}).all()


def lock_standing(connection: Connection, job_id: int) -> Row[*tuple[Any, ...]]:
    """Lock the job's row, so that of two beats the second finds the tick already made."""
    locks.lock(connection, job_id)
    return standing(connection, [job_id])[0]


def advance(connection: Connection, job_id: int, last_tick: datetime, made: int) -> None:
    moved = {"last_tick": last_tick, "ticks": handlers.c.ticks + made}
    connection.execute(update(handlers).where(handlers.c.id == job_id).values(moved))


def add(
    connection: Connection, job_id: int, scheduled_for: datetime, priority: int, *, overlap: bool
) -> tuple[str, Lane]:
    tick_id = new_id("tick")
    seq = connection.execute(
        insert(ticks)
        .values(
            id=tick_id,
            handler_id=job_id,
            priority=priority,
            created_at=now(),
            scheduled_for=scheduled_for,
            status="pending",
            cause=Cause(tick_id, tick_id, tick_id).dump(),
        )
        .returning(t.seq)
    ).scalar_one()
    # Ticks that share a key run one at a time, in order.
    return tick_id, deliveries.add(connection, job_id, seq, priority, key=None if overlap else "")


def has_unfinished(connection: Connection, job_id: int) -> bool:
    return connection.scalar(select(d.subject).where(d.handler_id == job_id, ~deliveries.FAILED).limit(1)) is not None


def supersede_unstarted(connection: Connection, job_id: int) -> int:
    untried = (d.failures + d.crashes + d.strikes == 0) & d.error.is_(None)
    waiting = connection.scalars(
        select(d.subject)
        .join_from(tables.deliveries, ticks, t.seq == d.subject)
        .where(d.handler_id == job_id, UNCLAIMED, untried, t.bookmark.is_(None))
    ).all()
    return settling.end_waiting(connection, Kind.JOB, job_id, waiting, Outcome.SKIPPED, "a later tick took its place")


_LOAD = select(ticks).where(among(t.seq, "seqs"))
_BOOKMARK = update(ticks).where(t.seq == bindparam("this"))


def load(connection: Connection, seqs: list[int]) -> Sequence[Row[*tuple[Any, ...]]]:
    return connection.execute(_LOAD, {"seqs": seqs}).all()


def save_bookmark(connection: Connection, seq: int, bookmark: str) -> None:
    connection.execute(_BOOKMARK, {"this": seq, "bookmark": bookmark})
