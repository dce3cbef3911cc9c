"""Finding deliveries: unfinished ones in their own table, and finished ones by their attempts."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import BigInteger, Connection, Select, case, literal, select

from celerybus.store import attempts
from celerybus.store.deliveries import FAILED, PARTITIONED, READY, SCHEDULED, UNCLAIMED, d
from celerybus.store.operating.paging import SCAN, AnyRow, Condition
from celerybus.store.sql import among, constant, now
from celerybus.store.tables import State, deliveries, handlers

SCAN_OF_FAILURES = 50_000  # as many as are counted into groups

TRIED = d.failures + d.crashes > 0

# Only a worker makes a scheduled delivery ready. With none up, what has fallen due is waiting all the same.
_LATER = SCHEDULED & (d.due_at > now())

# The states that an operator sees. Each unfinished delivery is in exactly one.
UNFINISHED: dict[str, Condition] = {
    "waiting": (READY & UNCLAIMED) | PARTITIONED | (SCHEDULED & (d.due_at <= now())),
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


def attempted_subjects(
    connection: Connection, handler_id: int, outcome: str | None, lowest: int, before: int, limit: int
) -> tuple[Sequence[int], int | None]:
    return attempts.highest_subjects(connection, handler_id, outcome, lowest, before, limit, SCAN)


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


def unfinished(connection: Connection, handler_ids: Collection[int], subjects: Collection[int]) -> Sequence[AnyRow]:
    query = select(deliveries, STANDING).where(among(d.handler_id, handler_ids), among(d.subject, subjects))
    return connection.execute(query).all()
