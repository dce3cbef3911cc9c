"""Waking a run that waits, and having one undo itself.

A run is *parked* while its delivery is scheduled with one of the two texts below. It looks at what it waits for once
more in the transaction that parks it, with the delivery locked, and whoever wakes it changes that row. So one of the
two always sees the other.

A delivery is locked before its run, and is waited for only upwards, from a branch to its parent. Everything else passes
over a locked delivery, and leaves a *signal* that a worker acts on a moment later. So a fan-out never waits for an
application's transaction, and a run and its branches cannot deadlock.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Float, bindparam, case, delete, func, insert, literal_column, select, update

from celerybus.model import undo_reasons
from celerybus.model.priorities import level_of
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import SCHEDULED, THESE, UNCLAIMED, d
from celerybus.store.sql import among, constant, now, taken_by
from celerybus.store.tables import State, deliveries, run_signals, runs
from celerybus.store.wake_ups import Lane

FOR_AN_EVENT = "it waits for an event"
FOR_BRANCHES = "it waits for its branches"

_BATCH = 1000
_WHILE_LOCKED = 0.05  # seconds until the next try

r, g = runs.c, run_signals.c

# Only the index of unfinished branches has `+ 0`, and only that of those under way `* 1`, so
# the planner can choose no other.
OPEN_BRANCH = r.parent_seq.is_not(None) & r.finished_at.is_(None)
PARENT = r.parent_seq + literal_column("0")
QUEUED = r.status.concat(constant("")) == constant("queued")  # a branch that has no delivery yet
STUCK = ("held", "failed")
NEEDS_A_PERSON = r.status.concat(constant("")).in_([*map(constant, STUCK)])

_HAS_DELIVERY = select(r.handler_id, r.seq, r.undo_reason).where(among(r.seq, "seqs"), r.finished_at.is_(None), ~QUEUED)
_UNFINISHED = Statement(_HAS_DELIVERY)
_BELOW = Statement(
    select(r.seq).where(OPEN_BRANCH, r.status != constant("queued"), among(r.parent_seq * literal_column("1"), "seqs"))
)


def _making_ready(condition: Any, *, afresh: bool) -> Statement:
    values = {"state": constant(State.READY), "due_at": now()}
    values |= dict.fromkeys(("failures", "crashes") if afresh else (), literal_column("0"))
    return Statement(
        update(deliveries)
        .where(taken_by(select(deliveries).where(THESE)))
        .values({name: case((condition, value), else_=d[name]) for name, value in values.items()})
        .returning(d.subject, d.priority, d.state, d.claim)
    )


_WAKE = _making_ready(SCHEDULED & d.error.in_([constant(FOR_AN_EVENT), constant(FOR_BRANCHES)]), afresh=False)
_INTERRUPT = _making_ready(SCHEDULED, afresh=True)
_FORCE = _making_ready(UNCLAIMED, afresh=True)
_SIGNAL = insert(run_signals).values(due_at=now(bindparam("delay", type_=Float)))


def send_later(connection: Connection, seqs: Collection[int], reason: str | None, delay: float) -> None:
    if seqs:
        connection.execute(_SIGNAL, [{"run_seq": seq, "reason": reason, "delay": delay} for seq in seqs])


def _change(
    connection: Connection, statement: Statement, rows: Sequence[Any], reason: str | None
) -> tuple[list[int], set[Lane]]:
    """Returns the runs whose deliveries this transaction has now locked, and the lanes to wake."""
    by_handler = defaultdict(list)
    for row in rows:
        by_handler[row.handler_id].append(row.seq)
    locked, lanes = [], set()
    for handler_id, seqs in by_handler.items():
        for seq, priority, state, claim in statement.rows(connection, handler=handler_id, subjects=seqs):
            locked.append(seq)
            if state == State.READY and claim is None:
                lanes.add(Lane(handler_id, level_of(priority)))
    send_later(connection, {row.seq for row in rows}.difference(locked), reason, _WHILE_LOCKED)
    return locked, lanes


def wake(connection: Connection, seqs: Sequence[int]) -> set[Lane]:
    """Those of these runs that are parked. Past one batch it is left to workers, so as not to hold up a fan-out."""
    if not seqs:
        return set()
    send_later(connection, seqs[_BATCH:], None, 0.0)
    return _change(connection, _WAKE, _UNFINISHED.rows(connection, seqs=seqs[:_BATCH]), None)[1]


def _open_branches(connection: Connection, seqs: Collection[int]) -> list[int]:
    return [seq for (seq,) in _BELOW.rows(connection, seqs=list(seqs))] if seqs else []


def open_branches_below(connection: Connection, seqs: Collection[int]) -> Iterator[int]:
    """At any depth, each after its parent. Not those that are queued."""
    while seqs := _open_branches(connection, seqs):
        yield from seqs


def stop(connection: Connection, seqs: Collection[int], reason: str, failure: str | None = None) -> set[Lane]:
    """Have these runs and their branches undo themselves, each after the step that it may be in.

    The branches of a run that is locked are stopped only with it, so no run finds them undone without knowing why.
    """
    lanes: set[Lane] = set()
    while seqs:
        stopped, woken = _stop(connection, seqs, reason, failure)
        lanes, seqs, failure = lanes | woken, _open_branches(connection, stopped), None
        reason = reason if reason == undo_reasons.BY_AN_OPERATOR else undo_reasons.WITH_ITS_PARENT
    return lanes


def stop_branches(connection: Connection, seq: int) -> set[Lane]:
    return stop(connection, _open_branches(connection, [seq]), undo_reasons.WITH_ITS_PARENT)


def _stop(
    connection: Connection, seqs: Collection[int], reason: str, failure: str | None
) -> tuple[list[int], set[Lane]]:
    """Only an operator's cancel disturbs a run that needs a person, or that is already being undone."""
    is_forced = reason == undo_reasons.BY_AN_OPERATOR
    unfinished = _UNFINISHED.rows(connection, seqs=list(seqs))
    rows = [row for row in unfinished if is_forced or row.undo_reason is None]
    locked, lanes = _change(connection, _FORCE if is_forced else _INTERRUPT, rows, reason)
    if locked:
        values: dict[str, Any] = {
            "undo_reason": func.coalesce(r.undo_reason, reason),
            "failure": case((r.undo_reason.is_(None), failure), else_=r.failure),
            "status": "compensating" if is_forced else case((NEEDS_A_PERSON, r.status), else_="compensating"),
            "is_forced": is_forced or r.is_forced,
        }
        connection.execute(update(runs).where(among(r.seq, locked)).values(values))
    return locked, lanes


_LINK = select(r.seq, r.id, r.handler_id, r.parent_seq, QUEUED.label("is_queued"))


def lock(connection: Connection, seq: int) -> Any:
    """Wait for a run's delivery, and lock it. Returns the run's `id`, `parent_seq` and more, or None if it is over."""
    run = connection.execute(_LINK.where(r.seq == seq)).first()
    if run is None or run.is_queued:
        return run
    this = (d.handler_id == run.handler_id) & (d.subject == seq)
    return run if connection.scalar(select(d.subject).where(this).with_for_update()) else None


def cancel(connection: Connection, seq: int, reason: str, failure: str | None = None) -> set[Lane] | None:
    """Stop a run, and the runs that it is a branch of, before this transaction ends. None if it is over."""
    first = run = lock(connection, seq)
    if first is None:
        return None
    above = []
    while run.parent_seq is not None and (run := lock(connection, run.parent_seq)) is not None:
        above.append(run.seq)
    lanes = stop(connection, [seq], reason, failure)
    return lanes | stop(connection, above, undo_reasons.from_branch(first.id, reason), failure) if above else lanes


_DUE = select(run_signals).where(g.due_at <= now()).order_by(g.due_at).limit(_BATCH)
_TAKE = Statement(delete(run_signals).where(taken_by(_DUE)).returning(g.run_seq, g.reason))
_FORGET = Statement(delete(run_signals).where(taken_by(select(run_signals).where(among(g.run_seq, "seqs")))))


def act_on_due(connection: Connection) -> None:
    """A batch of the signals."""
    by_reason = defaultdict(list)
    for seq, reason in _TAKE.rows(connection):
        by_reason[reason].append(seq)
    for reason, seqs in by_reason.items():
        if reason is None:
            wake(connection, seqs)
        else:
            stop(connection, seqs, reason)


def forget(connection: Connection, seqs: Collection[int]) -> None:
    _FORGET.send(connection, seqs=list(seqs))
