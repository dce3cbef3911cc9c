"""Deleting finished work once the retention period has passed. Unfinished and failed work is never touched."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Table, bindparam, delete, exists, select, update

from celerybus import payloads
from celerybus.names import references_in
from celerybus.store import locks, packs
from celerybus.store.database import Database
from celerybus.store.sql import among, now
from celerybus.store.statistics import ALL_TIME
from celerybus.store.tables import (
    SUBJECTS,
    Kind,
    attempts,
    deliveries,
    events,
    handlers,
    notifications,
    outbox,
    references,
    runs,
    statistics,
    steps,
    unwanted,
)

BATCH = 1000

# What only this can stop from happening again outlives its row's contents.
_KEEPS_A_KEY = {
    Kind.CHANNEL: notifications.c.once_key.is_not(None)
    & (notifications.c.once_until.is_(None) | (notifications.c.once_until > now())),
    Kind.WORKFLOW: runs.c.once,
}
_EMPTIED: dict[Kind, dict[str, Any]] = {
    Kind.CHANNEL: {"data": "{}", "cause": None},
    Kind.WORKFLOW: {"arguments": None, "cause": None},
}


def prune(database: Database, retention: float) -> Iterator[tuple[Kind, int]]:
    """One pass, oldest first, a transaction for each batch. Yields how many went in each."""
    for kind in Kind:
        after: int | None = 0
        while after is not None:
            with database.transaction() as connection:
                locks.lock(connection, locks.PRUNING)
                pruned, after = _prune_batch(connection, kind, after, retention)
            yield kind, pruned
    with database.transaction() as connection:
        oldest = int(connection.execute(select(now(-retention))).scalar_one().timestamp() // 60)
        connection.execute(delete(statistics).where(statistics.c.minute > ALL_TIME, statistics.c.minute < oldest))
        connection.execute(delete(unwanted).where(unwanted.c.last_at < now(-retention)))


def _prune_batch(connection: Connection, kind: Kind, after: int, retention: float) -> tuple[int, int | None]:
    table = SUBJECTS[kind]
    page = connection.execute(
        select(table.c.seq, table.c.created_at < now(-retention))
        .where(table.c.seq > after)
        .order_by(table.c.seq)
        .limit(BATCH)
    ).all()
    old = [seq for seq, is_old in page if is_old]
    if not old:
        return 0, None
    owners = list(connection.scalars(select(handlers.c.id).where(handlers.c.kind == kind)))
    finished = sorted(set(old) - _still_needed(connection, kind, owners, old, retention))
    if finished:
        connection.execute(
            delete(attempts).where(among(attempts.c.handler_id, owners), among(attempts.c.subject, finished))
        )
        packs.forget(connection, owners, finished)
    return _delete(connection, kind, table, finished) if finished else 0, page[-1][0] if len(page) == BATCH else None


def _still_needed(connection: Connection, kind: Kind, owners: list[int], seqs: list[int], retention: float) -> set[int]:
    def within(column: Any) -> Any:
        return column.between(seqs[0], seqs[-1])

    # In the order in which work moves, so that what moves meanwhile is seen at least once.
    queries = [
        select(deliveries.c.subject).where(among(deliveries.c.handler_id, owners), within(deliveries.c.subject)),
        select(attempts.c.subject).where(
            among(attempts.c.handler_id, owners),
            within(attempts.c.subject),
            attempts.c.finished_at >= now(-retention),
        ),
    ]
    if kind is Kind.SUBSCRIBER:
        queries.insert(0, select(outbox.c.event_seq).where(within(outbox.c.event_seq)))
    if kind is Kind.CHANNEL:  # while its event can be replayed, the row is what stops a second send
        replayable = exists().where(events.c.id == notifications.c.causation_id)
        queries.append(select(notifications.c.seq).where(within(notifications.c.seq), replayable))
    needed = {seq for query in queries for seq in connection.scalars(query)}
    return needed | {
        each.subject for each in packs.of(connection, owners, seqs, packs.p.finished_at >= now(-retention))
    }


def _delete(connection: Connection, kind: Kind, table: Table, seqs: list[int]) -> int:
    these = among(table.c.seq, seqs)
    if kind is Kind.SUBSCRIBER:
        _forget_references(connection, connection.execute(select(events.c.seq, events.c.payload).where(these)).all())
    if kind is Kind.WORKFLOW:
        connection.execute(delete(steps).where(among(steps.c.run_seq, seqs)))
    if kind in _KEEPS_A_KEY:
        emptied = update(table).where(these, _KEEPS_A_KEY[kind], table.c.cause.is_not(None))
        connection.execute(emptied.values(_EMPTIED[kind]))
        these &= ~_KEEPS_A_KEY[kind]
    return connection.execute(delete(table).where(these)).rowcount


_FORGET = delete(references).where(
    references.c.reference == bindparam("value"), references.c.event_seq == bindparam("seq")
)


def _forget_references(connection: Connection, rows: Sequence[Any]) -> None:
    found = [{"value": value, "seq": seq} for seq, payload in rows for value in _references(payload)]
    if found:
        connection.execute(_FORGET, found)


def _references(payload: str) -> list[str]:
    try:
        return references_in(payloads.decode(payload))
    except Exception:
        return []  # an unreadable payload must not stop all pruning
