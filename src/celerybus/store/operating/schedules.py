"""Finding and pausing schedules."""

from collections.abc import Sequence

from sqlalchemy import Connection, case, select, update

from celerybus.store.operating.paging import AnyRow, Found, Window
from celerybus.store.schedules import ACTIVE, s
from celerybus.store.sql import among, now
from celerybus.store.tables import schedules

_LAST_CHARACTER = "\U0010ffff"
_HAS_ERROR = s.error.is_not(None)
_IN_STATE = {"active": ACTIVE & ~_HAS_ERROR, "paused": ~ACTIVE, "failing": ACTIVE & _HAS_ERROR}


def find(connection: Connection, window: Window, prefix: str | None, state: str | None) -> Found:
    query = select(s.seq).where(s.seq < window.before)
    if prefix is not None:
        query = query.where(s.name >= prefix, s.name < prefix + _LAST_CHARACTER)
    if state is not None:
        query = query.where(_IN_STATE[state])
    if window.since is not None:
        query = query.where(s.created_at >= window.since)
    seqs = connection.scalars(query.order_by(s.seq.desc()).limit(window.limit + 1)).all()
    rows = connection.execute(select(schedules).where(among(s.seq, seqs[: window.limit])).order_by(s.seq.desc())).all()
    return Found(rows, seqs[window.limit - 1] if len(seqs) > window.limit else None)


def named(connection: Connection, name: str) -> AnyRow | None:
    return connection.execute(select(schedules).where(s.name == name)).first()


def names_of_failing(connection: Connection, most: int) -> Sequence[str]:
    return connection.scalars(select(s.name).where(_IN_STATE["failing"]).order_by(s.seq).limit(most)).all()


def pause(connection: Connection, seq: int) -> bool:
    return bool(connection.execute(update(schedules).where(s.seq == seq, ACTIVE).values(paused_at=now())).rowcount)


def resume(connection: Connection, seq: int) -> bool:
    due_at = case((s.next_tick > now(), s.next_tick), else_=now())  # the pause does not count as a beat's lateness
    ticks_after = case(((s.catch_up == "none") & (s.ticks_after < now()), now()), else_=s.ticks_after)
    resumed = update(schedules).where(s.seq == seq, ~ACTIVE)
    return bool(connection.execute(resumed.values(paused_at=None, due_at=due_at, ticks_after=ticks_after)).rowcount)
