"""Finding deliveries: unfinished ones in their own table, and finished ones by their attempts."""

from collections.abc import Collection, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

from sqlalchemy import BigInteger, Connection, Select, case, literal, select

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store import packs
from celerybus.store.deliveries import FAILED, READY, SCHEDULED, UNCLAIMED, d
from celerybus.store.operating.paging import SCAN, AnyRow, Condition
from celerybus.store.sql import among, constant, now
from celerybus.store.tables import State, attempts, deliveries, handlers

a = attempts.c

SCAN_OF_FAILURES = 50_000  # as many as are counted into groups

_IN_ORDER = attrgetter("finished_at")

TRIED = d.failures + d.crashes > 0

# Only a worker makes a scheduled delivery ready. With none up, what has fallen due is waiting all the same.
_LATER = SCHEDULED & (d.due_at > now())

# The states that an operator sees. Each unfinished delivery is in exactly one.
UNFINISHED: dict[str, Condition] = {
    "waiting": (READY & UNCLAIMED) | (SCHEDULED & (d.due_at <= now())),
    "running": READY & ~UNCLAIMED,
    "retrying": _LATER & TRIED,
    "scheduled": _LATER & ~TRIED,
    "blocked": d.state == constant(State.BLOCKED),
    "failed": FAILED,
}
STANDING = case(*((condition, constant(state)) for state, condition in UNFINISHED.items())).label("standing")

_ANY = select(d.subject).where(d.handler_id == handlers.c.id).limit(1).scalar_subquery()
_BUSY = select(handlers.c.id).where(_ANY.is_not(None))


def busy_handlers(connection: Connection) -> Sequence[int]:
    """Those that have an unfinished or failed delivery."""
    return connection.scalars(_BUSY).all()


def _newest(handler_id: int, state: str | None, before: int, since: datetime | None) -> Select[int]:
    query = select(d.subject).where(d.handler_id == handler_id, d.subject < literal(before, BigInteger))
    if state in UNFINISHED:
        query = query.where(UNFINISHED[state])
    if since is not None:
        query = query.where(d.due_at >= since)
    return query.order_by(d.subject.desc())


def unfinished_subjects(
    connection: Connection, handler_id: int, state: str | None, before: int, since: datetime | None, limit: int
) -> Sequence[int]:
    return connection.scalars(_newest(handler_id, state, before, since).limit(limit)).all()


def failing(
    connection: Connection, handler_id: int, state: str | None, before: int, since: datetime | None
) -> Sequence[AnyRow]:
    """The newest failed and retrying ones, with their errors."""
    query = _newest(handler_id, state, before, since).where(FAILED | UNFINISHED["retrying"]).add_columns(d.error)
    return connection.execute(query.limit(SCAN_OF_FAILURES)).all() if state in (None, *UNFINISHED) else ()


def attempted_subjects(
    connection: Connection, handler_id: int, outcome: str | None, lowest: int, before: int, limit: int
) -> tuple[Sequence[int], int | None]:
    """Also returns the subject at which the search for an outcome gave up, if it did."""
    query = (
        select(a.subject)
        .where(a.handler_id == handler_id, a.subject < literal(before, BigInteger))
        .order_by(a.subject.desc())
    )
    stopped = None
    if outcome is not None:
        stopped = connection.scalar(query.where(a.subject >= lowest).offset(SCAN).limit(1))
        query = query.where(a.outcome == outcome)
    query = query.where(a.subject >= (stopped or lowest))  # given two lower bounds, SQLite uses only the first
    found = set(connection.scalars(query.distinct().limit(limit)))
    if outcome in (None, Outcome.DONE):
        found.update(packs.highest_subjects(connection, handler_id, stopped or lowest, before, limit))
    return sorted(found, reverse=True)[:limit], stopped if len(found) < limit else None


def unfinished(connection: Connection, handler_ids: Collection[int], subjects: Collection[int]) -> Sequence[AnyRow]:
    query = select(deliveries, STANDING).where(among(d.handler_id, handler_ids), among(d.subject, subjects))
    return connection.execute(query).all()


def endings(connection: Connection, handler_ids: Collection[int], subjects: Collection[int]) -> Sequence[Any]:
    """Oldest first: a replayed event has ended more than once."""
    query = select(attempts).where(
        among(a.handler_id, handler_ids), among(a.subject, subjects), a.outcome.in_(sorted(FINAL))
    )
    return sorted([*connection.execute(query), *packs.of(connection, handler_ids, subjects)], key=_IN_ORDER)


def latest_attempts(connection: Connection, handler_id: int, subject: int, limit: int) -> Sequence[Any]:
    """Oldest first."""
    query = select(attempts).where(a.handler_id == handler_id, a.subject == subject)
    rows = connection.execute(query.order_by(a.finished_at.desc(), a.number.desc()).limit(limit)).all()
    return sorted([*rows[::-1], *packs.of(connection, [handler_id], [subject])], key=_IN_ORDER)[-limit:]
