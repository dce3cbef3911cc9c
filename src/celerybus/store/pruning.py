"""Deleting finished work once the retention period has passed. Unfinished and failed work is never touched."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Table, bindparam, case, delete, func, select, text, tuple_, update

from celerybus.model import payloads
from celerybus.model.causes import Cause
from celerybus.model.names import references_in
from celerybus.store import attempts, expiry, indexing, locks, waits
from celerybus.store.database import Database
from celerybus.store.notifications import HOLDS_ONCE
from celerybus.store.sql import among, now, one_of
from celerybus.store.statistics import ALL_TIME
from celerybus.store.tables import (
    SUBJECTS,
    Kind,
    deliveries,
    events,
    handlers,
    notifications,
    outbox,
    references,
    run_keys,
    runs,
    statistics,
    steps,
    unwanted,
)
from celerybus.store.tables._subjects import UNPRUNED_NOTIFICATION, UNPRUNED_RUN

BATCH = 1000
_PAYLOADS_AT_ONCE = 2_000_000  # characters

# A row with a `once` key is emptied and not deleted, because only that key stops a repeat.
_KEEPS_A_KEY = {Kind.CHANNEL: HOLDS_ONCE, Kind.WORKFLOW: runs.c.once}
_EMPTIED: dict[Kind, dict[str, Any]] = {
    Kind.CHANNEL: {"data": "{}", "cause": None, "envelope": None},
    Kind.WORKFLOW: {
        "arguments": None,
        "cause": None,
        "unset": None,
        "added_fields": None,
        **dict.fromkeys(["result", "result_unset", "failure", "snapshot"]),
        "defaults": case((runs.c.defaults.is_not(None), "{}")),
    },
}
_UNPRUNED = {Kind.CHANNEL: UNPRUNED_NOTIFICATION, Kind.WORKFLOW: UNPRUNED_RUN}


def prune(database: Database, retention: float) -> Iterator[tuple[Kind, int]]:
    """One pass, oldest first, a transaction for each batch. Yields how many went in each."""
    while expiry.expire(database):
        yield Kind.CHANNEL, 0
    for kind in Kind:
        after: int | None = 0
        while after is not None:
            with database.transaction() as connection:
                locks.lock(connection, locks.PRUNING)
                pruned, after = _prune_batch(connection, kind, after, retention)
            yield kind, pruned
    yield from _prune_ended_windows(database)
    yield from _prune_replay_keys(database, retention)
    with database.transaction() as connection:
        oldest = int(connection.execute(select(now(-retention))).scalar_one().timestamp() // 60)
        connection.execute(delete(statistics).where(statistics.c.minute > ALL_TIME, statistics.c.minute < oldest))
        connection.execute(delete(unwanted).where(unwanted.c.last_at < now(-retention)))


def _prune_batch(connection: Connection, kind: Kind, after: int, retention: float) -> tuple[int, int | None]:
    table = SUBJECTS[kind]
    query = select(table.c.seq, table.c.created_at < now(-retention)).where(table.c.seq > after)
    if kind in _UNPRUNED:
        query = query.where(text(f"({_UNPRUNED[kind]})"))
    page = connection.execute(query.order_by(table.c.seq).limit(BATCH)).all()
    old = [seq for seq, is_old in page if is_old]
    if not old:
        return 0, None
    owners = list(connection.scalars(select(handlers.c.id).where(handlers.c.kind == kind)))
    finished = sorted(set(old) - _still_needed(connection, kind, owners, old, retention))
    if finished:
        attempts.forget(connection, owners, finished)
    return _delete(connection, kind, table, finished) if finished else 0, page[-1][0] if len(page) == BATCH else None


def _prune_ended_windows(database: Database) -> Iterator[tuple[Kind, int]]:
    """Delete the emptied notifications whose `once_per` is over."""
    n = notifications.c
    ended = select(n.seq).where(n.cause.is_(None), n.once_until <= now(), n.finished_at.is_not(None)).limit(BATCH)
    deleted = BATCH
    while deleted == BATCH:
        with database.transaction() as connection:
            locks.lock(connection, locks.PRUNING)
            seqs = connection.scalars(
                delete(notifications).where(n.seq.in_(ended.correlate(None))).returning(n.seq)
            ).all()
            indexing.forget(connection, Kind.CHANNEL, seqs)
            deleted = len(seqs)
        yield Kind.CHANNEL, deleted


def _prune_replay_keys(database: Database, retention: float) -> Iterator[tuple[Kind, int]]:
    k = run_keys.c
    old = select(run_keys).where(k.cause.is_not(None), k.created_at < now(-retention))
    rest = old
    while True:
        with database.transaction() as connection:
            locks.lock(connection, locks.PRUNING)
            page = connection.execute(rest.order_by(k.created_at, k.key).limit(BATCH)).all()
            causes = {(row.handler_id, row.key): row.cause for row in page}
            if gone := causes.keys() - _replayable(connection, causes):
                connection.execute(_FORGET_KEY, [{"handler": handler_id, "gone": key} for handler_id, key in gone])
        yield Kind.WORKFLOW, 0
        if len(page) < BATCH:
            return
        rest = old.where(tuple_(k.created_at, k.key) > (page[-1].created_at, page[-1].key))


_FORGET_KEY = delete(run_keys).where(run_keys.c.handler_id == bindparam("handler"), run_keys.c.key == bindparam("gone"))


def _replayable(connection: Connection, causes: Mapping[Any, str | None]) -> set[Any]:
    """Those that a replay of some retained event would make again, however far up their chain it is."""
    forebears = {each: Cause.load(cause).forebears for each, cause in causes.items()}
    wanted = {"wanted": list(set().union(*forebears.values()))}
    retained = {
        found
        for column in (events.c.id, events.c.lineage)
        for found in connection.scalars(select(column).where(one_of(column, "wanted")).distinct(), wanted)
    }
    return {each for each in causes if not retained.isdisjoint(forebears[each])}


def _still_needed(connection: Connection, kind: Kind, owners: list[int], seqs: list[int], retention: float) -> set[int]:
    def within(column: Any) -> Any:
        return column.between(seqs[0], seqs[-1])

    # In the order in which work moves, so that what moves meanwhile is seen at least once.
    queries = [select(deliveries.c.subject).where(among(deliveries.c.handler_id, owners), within(deliveries.c.subject))]
    if kind is Kind.SUBSCRIBER:
        queries.insert(0, select(outbox.c.event_seq).where(within(outbox.c.event_seq)))
    needed = {seq for query in queries for seq in connection.scalars(query)}
    needed |= attempts.recent_subjects(connection, owners, seqs, retention)
    if kind in _KEEPS_A_KEY:  # its row is what stops a replay from sending or starting it again
        table = SUBJECTS[kind]
        rows = connection.execute(select(table.c.seq, table.c.cause).where(among(table.c.seq, set(seqs) - needed)))
        needed |= _replayable(connection, {row.seq: row.cause for row in rows})
    if kind is Kind.SUBSCRIBER:
        needed |= waits.still_wanted(connection, seqs)
    if kind is Kind.WORKFLOW:
        needed |= _branches_of_kept_runs(connection, seqs, going=set(seqs) - needed)
    return needed


def _branches_of_kept_runs(connection: Connection, seqs: list[int], going: set[int]) -> set[int]:
    """A branch that is over may yet have to be undone, and is a part of its root's page."""
    root = runs.alias().c
    is_kept = (
        select(root.seq).where(root.seq == runs.c.root_seq, root.cause.is_not(None)).scalar_subquery().is_not(None)
    )
    rows = connection.execute(select(runs.c.seq, runs.c.root_seq).where(among(runs.c.seq, seqs), is_kept))
    return {seq for seq, root_seq in rows if root_seq not in going}


def _delete(connection: Connection, kind: Kind, table: Table, seqs: list[int]) -> int:
    these = among(table.c.seq, seqs)
    if kind is Kind.SUBSCRIBER:
        forget_references(connection, seqs)
    if kind is Kind.WORKFLOW:
        connection.execute(delete(steps).where(among(steps.c.run_seq, seqs)))
        waits.forget(connection, seqs)
    if kind in _KEEPS_A_KEY:
        emptied = update(table).where(these, _KEEPS_A_KEY[kind], table.c.cause.is_not(None))
        connection.execute(emptied.values(_EMPTIED[kind]))
        these &= ~_KEEPS_A_KEY[kind]
    deleted = connection.execute(delete(table).where(these)).rowcount
    indexing.forget(connection, kind, seqs)
    return deleted


_FORGET = delete(references).where(
    references.c.reference == bindparam("value"), references.c.event_seq == bindparam("seq")
)


def _payloads(connection: Connection, seqs: list[int]) -> Iterator[Sequence[Any]]:
    """A few at a time, since each may be as large as 1 MiB."""
    e = events.c
    groups: defaultdict[int, list[int]] = defaultdict(list)
    total = 0
    for seq, length in connection.execute(select(e.seq, func.length(e.payload)).where(among(e.seq, seqs))).all():
        total += length
        groups[total // _PAYLOADS_AT_ONCE].append(seq)
    for group in groups.values():
        yield connection.execute(select(e.seq, e.payload).where(among(e.seq, group))).all()


def forget_references(connection: Connection, seqs: list[int]) -> None:
    for rows in _payloads(connection, seqs):
        if found := [{"value": value, "seq": seq} for seq, payload in rows for value in references_of(payload)]:
            connection.execute(_FORGET, found)


def references_of(payload: str) -> list[str]:
    try:
        return references_in(payloads.decode(payload))
    except Exception:
        return []  # an unreadable payload must not stop all pruning
