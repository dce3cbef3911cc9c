"""A run's branches, and the runs that a deploy must be able to resume."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import BigInteger, Connection, case, func, literal, select

from celerybus.store.deliveries import d
from celerybus.store.operating.paging import AnyRow
from celerybus.store.sql import among
from celerybus.store.tables import runs

r = runs.c

_NEEDS_A_LOOK = case(
    {"held": 0, "failed": 0, "running": 1, "compensating": 1},
    value=r.status,
    else_=case((r.failure.is_(None), 2), else_=0),
)


def count_branches(connection: Connection, parents: Collection[int]) -> dict[tuple[int, int], dict[str, int]]:
    """By the parent and the position of the fork, and then by status."""
    query = select(r.parent_seq, r.fork_position, r.status, func.count()).where(among(r.parent_seq, parents))
    counts: defaultdict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    for parent, position, status, number in connection.execute(query.group_by(r.parent_seq, r.fork_position, r.status)):
        counts[parent, position][status] = number
    return counts


def some_branches(connection: Connection, parent: int, position: int, limit: int) -> Sequence[AnyRow]:
    """In their order. If there are more than the limit, those that have gone wrong or are under way are chosen."""
    of_fork = select(r.seq).where(r.parent_seq == parent, r.fork_position == position)
    seqs = connection.scalars(of_fork.order_by(_NEEDS_A_LOOK, r.fork_index).limit(limit)).all()
    return sorted(connection.execute(select(runs).where(among(r.seq, seqs))), key=lambda row: row.fork_index)


def branches_of(connection: Connection, parent: int, before: int, limit: int) -> list[int]:
    """Newest first."""
    query = select(r.seq).where(r.parent_seq == parent, r.seq + 0 < literal(before, BigInteger))
    return list(connection.scalars(query.order_by((r.seq + 0).desc()).limit(limit)))


def ids_of(connection: Connection, seqs: Collection[int]) -> dict[int, str]:
    rows = connection.execute(select(r.seq, r.id).where(among(r.seq, seqs))) if seqs else ()
    return {row.seq: row.id for row in rows}


def unfinished(connection: Connection, handler_id: int, after: int, limit: int) -> Sequence[int]:
    query = select(d.subject).where(d.handler_id == handler_id, d.subject > after)
    return connection.scalars(query.order_by(d.subject).limit(limit)).all()


def dormant_branches(connection: Connection, parents: Collection[int]) -> Sequence[int]:
    """Those that have no delivery, but may be given one: to begin, or to be undone."""
    query = select(r.seq).where(among(r.parent_seq, parents), r.status.concat("").in_(["queued", "succeeded"]))
    return connection.scalars(query).all()
