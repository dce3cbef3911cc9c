"""What an operator changes: deliveries, pauses and subscriptions."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import Connection, case, delete, false, func, or_, select, update

from celerybus.model import undo_reasons
from celerybus.model.outcomes import Outcome
from celerybus.store import branches, keys, locks, progress, run_signals, settling, waits
from celerybus.store.deliveries import FAILED, UNCLAIMED, d
from celerybus.store.operating.listing import STANDING, UNFINISHED
from celerybus.store.operating.paging import AnyRow, Condition
from celerybus.store.runs import IN_DOUBT, StepStatus, load
from celerybus.store.sql import among, now
from celerybus.store.tables import Kind, State, deliveries, handlers, runs, steps, subscriptions

BATCH = 1000

_DISCARDED = "discarded by an operator"


_STATE = select(d.handler_id, d.subject, d.error, d.due_at, STANDING)


def _in(states: Collection[str]) -> Condition:
    return or_(false(), *(UNFINISHED[state] for state in states))


def next_batch(
    connection: Connection,
    handler_id: int,
    states: Collection[str],
    since: datetime | None,
    subjects: Collection[int] | None,
    after: int,
) -> Sequence[AnyRow]:
    query = _STATE.where(d.handler_id == handler_id, d.subject > after, _in(states))
    if since is not None:
        query = query.where(d.due_at >= since)
    if subjects is not None:
        query = query.where(among(d.subject, subjects))
    return connection.execute(query.order_by(d.subject).limit(BATCH)).all()


def lock(
    connection: Connection, handler_id: int, subjects: Collection[int], states: Collection[str]
) -> Sequence[AnyRow]:
    """These deliveries as they are now, and will stay until the transaction ends."""
    locks.lock(connection, handler_id)
    query = _STATE.where(d.handler_id == handler_id, among(d.subject, subjects), _in(states))
    return connection.execute(query.order_by(d.subject).with_for_update()).all()


def retry(connection: Connection, kind: Kind, handler_id: int, subjects: Collection[int]) -> int:
    """Of locked deliveries. A failed one gets all its retries anew. One that still has some is only brought forward."""
    afresh = {name: case((FAILED, 0), else_=d[name]) for name in ("failures", "crashes", "strikes")}
    retried = connection.execute(
        update(deliveries)
        .where(d.handler_id == handler_id, among(d.subject, subjects))
        .values(state=State.READY, due_at=now(), **afresh)
        .returning(d.subject, d["key"])
    ).all()
    progress.reopen(connection, kind, [subject for subject, _ in retried])
    keys.unblock(connection, handler_id, {key for _, key in retried if key is not None})
    if kind is Kind.WORKFLOW:
        branches.reflect_in_parents(connection, subjects)
    return len(retried)


def discard(connection: Connection, kind: Kind, handler_id: int, subjects: Collection[int]) -> int:
    if kind is Kind.WORKFLOW:
        return _discard_runs(connection, handler_id, subjects)
    return settling.end_waiting(connection, kind, handler_id, subjects, Outcome.DISCARDED, _DISCARDED)


def _discard_runs(connection: Connection, handler_id: int, seqs: Collection[int]) -> int:
    """Each with its branches, and none while a branch of it is running. The parent of a branch is undone."""
    has_branches = list(run_signals.open_branches_below(connection, seqs))
    chosen = [seq for seq in seqs if not has_branches or _discard_branches(connection, seq)]
    ended = _end_runs(connection, handler_id, chosen)
    query = select(runs.c.seq).where(among(runs.c.seq, chosen), runs.c.parent_seq.is_not(None))
    for branch in list(load(connection, list(connection.scalars(query.where(runs.c.status == "discarded"))))):
        reason = undo_reasons.branch_was(branch.id, "discarded")
        run_signals.cancel(connection, branch.parent_seq or 0, reason)
        branches.after_end(connection, branch)
        branches.reflect_in_parents(connection, [branch.seq])
    return ended


def _discard_branches(connection: Connection, seq: int) -> bool:
    """All of them, or none if one is running."""
    below = list(run_signals.open_branches_below(connection, [seq]))
    by_handler = defaultdict(list)
    for branch, handler_id in connection.execute(select(runs.c.seq, runs.c.handler_id).where(among(runs.c.seq, below))):
        by_handler[handler_id].append(branch)
    for handler_id, these in by_handler.items():
        free = select(d.subject).where(d.handler_id == handler_id, among(d.subject, these), UNCLAIMED)
        if len(connection.scalars(free.with_for_update(skip_locked=True)).all()) < len(these):
            return False
    for handler_id, these in by_handler.items():
        _end_runs(connection, handler_id, these)
    for parent in (seq, *below) if below else ():
        branches.discard_queued(connection, parent, _DISCARDED)
    return True


def _end_runs(connection: Connection, handler_id: int, seqs: Collection[int]) -> int:
    waits.end_all(connection, seqs)
    run_signals.forget(connection, seqs)
    return settling.end_waiting(connection, Kind.WORKFLOW, handler_id, seqs, Outcome.DISCARDED, _DISCARDED)


def stuck_branches(connection: Connection, seq: int) -> list[tuple[int, int]]:
    """The handler and `seq` of each of a run's branches, at any depth, that is held or failed."""
    below = among(runs.c.seq, list(run_signals.open_branches_below(connection, [seq])))
    rows = connection.execute(select(runs.c.handler_id, runs.c.seq).where(below, run_signals.NEEDS_A_PERSON))
    return [(handler_id, branch) for handler_id, branch in rows]


def count_half_done(connection: Connection, run_seqs: Collection[int]) -> int:
    """Runs with a step that has, or may have, taken effect."""
    acted = among(steps.c.run_seq, run_seqs) & steps.c.status.in_([StepStatus.DONE, *IN_DOUBT])
    return connection.execute(select(func.count(steps.c.run_seq.distinct())).where(acted)).scalar_one()


def set_paused(connection: Connection, handler_id: int, paused: bool) -> bool:
    changing = update(handlers).where(handlers.c.id == handler_id, handlers.c.paused != paused)
    return bool(connection.execute(changing.values(paused=paused)).rowcount)


def unsubscribe(connection: Connection, handler_id: int, pattern: str | None) -> None:
    """Without a pattern, the handler is also marked as one that no code has."""
    locks.lock(connection, locks.SCHEMA)
    ending = delete(subscriptions).where(subscriptions.c.handler_id == handler_id)
    connection.execute(ending if pattern is None else ending.where(subscriptions.c.pattern == pattern))
    if pattern is None:
        gone = {"seen_at": None, "timetable": None, "last_tick": None, "paused": False}
        connection.execute(update(handlers).where(handlers.c.id == handler_id).values(gone))
