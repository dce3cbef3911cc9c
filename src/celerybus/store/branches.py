"""Branches: the runs that a run has spawned.

A *fork* is one call of `spawn` or `map`. It has a row among its run's steps, and a branch for each item. Whoever
changes or judges a fork's branches as a whole first changes that row, so they take turns at any isolation level.
Under a limit, the branches that have no slot yet are *queued*: they have no delivery.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Integer, bindparam, insert, select, true, update

from celerybus.model import undo_reasons
from celerybus.model.priorities import level_of
from celerybus.store import deliveries, run_signals
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import d
from celerybus.store.run_signals import FOR_BRANCHES, NEEDS_A_PERSON, OPEN_BRANCH, PARENT, QUEUED
from celerybus.store.runs import IN_DOUBT, IS_OF_NAMED_WORKFLOW, StoredRun, since_of
from celerybus.store.sql import among, now, seconds_since
from celerybus.store.tables import State, runs, steps
from celerybus.store.wake_ups import Lane

r, s = runs.c, steps.c

_ALL = 2**31 - 1


class NewBranch(NamedTuple):
    id: str
    cause: str
    arguments: str
    unset: str | None = None
    defaults: str = "{}"


class NewFork(NamedTuple):
    position: int
    handler_id: int
    priority: int
    limit: int | None
    step_name: str | None  # if its branches are steps, and not workflows
    deadline: float | None
    branches: Sequence[NewBranch]


class BranchResult(NamedTuple):
    text: str
    unset: str | None
    held_emits: str | None


_PARENT, _POSITION = bindparam("parent", type_=BigInteger), bindparam("at_position", type_=Integer)
_OF_FORK = (r.parent_seq == _PARENT) & (r.fork_position == _POSITION)
_OPEN = OPEN_BRANCH & (PARENT == _PARENT)
_OPEN_OF_FORK = _OPEN & (r.fork_position == _POSITION)
_FORK = (s.run_seq == _PARENT) & (s.position == _POSITION)

_TAKE_TURN = Statement(update(steps).where(_FORK).values(status=s.status).returning(s.is_awaited))
_AWAIT = Statement(update(steps).where(_FORK).values(is_awaited=true()))
_NEXT = Statement(
    select(r.seq, r.handler_id, r.priority, seconds_since(r.created_at) - seconds_since(r.deadline_at))
    .where(_OPEN_OF_FORK, QUEUED, r.fork_index > bindparam("after"), r.undo_reason.is_not(None) == bindparam("undoing"))
    .order_by(PARENT, r.fork_position, r.fork_index)
    .limit(bindparam("size", type_=Integer))
)
_SET_STATUS = Statement(update(runs).where(among(r.seq, "seqs")).values(status=bindparam("new_status")))
# From the end, where the index has the fewest entries of branches that are over.
_UNDER_WAY = Statement(
    select(r.seq)
    .where(_OPEN_OF_FORK, ~QUEUED)
    .order_by(PARENT.desc(), r.fork_position.desc(), r.fork_index.desc())
    .limit(bindparam("size", type_=Integer))
)
_WAITS_FOR = select(d.error).where(d.handler_id == r.handler_id, d.subject == r.seq, d.state == State.SCHEDULED.value)
_STANDING = Statement(select(r.undo_reason, _WAITS_FOR.scalar_subquery()).where(r.seq == _PARENT))


def add(connection: Connection, parent: StoredRun, fork: NewFork) -> set[Lane]:
    if not fork.branches:
        return set()
    since = since_of(connection, parent)
    shared = {
        "handler_id": fork.handler_id,
        "priority": fork.priority,
        "status": "queued",
        "once": False,
        "created_at": now(),
        "deadline_at": None if fork.deadline is None else now(fork.deadline),
        "last_event": since.last_event,
        "snapshot": since.snapshot,
        "root_seq": parent.root,
        "parent_seq": parent.seq,
        "fork_position": fork.position,
        "fork_limit": fork.limit,
        "step_name": fork.step_name,
    }
    rows = [{**branch._asdict(), "fork_index": index} for index, branch in enumerate(fork.branches)]
    connection.execute(insert(runs).values(shared), rows)
    this = {"parent": parent.seq, "at_position": fork.position}
    return _admit(connection, this, fork.limit or _ALL, undoing=False)


def _admit(connection: Connection, fork: dict[str, Any], size: int, *, undoing: bool, after: int = -1) -> set[Lane]:
    """Give deliveries to the first of a fork's queued branches."""
    rows = _NEXT.rows(connection, **fork, after=after, undoing=undoing, size=size)
    if not rows:
        return set()
    seqs, (_, handler_id, priority, deadline) = [row.seq for row in rows], rows[0]
    _SET_STATUS.send(connection, seqs=seqs, new_status="compensating" if undoing else "running")
    if deadline is not None and not undoing:  # it counts from now, and not from the spawn
        connection.execute(update(runs).where(among(r.seq, seqs)).values(deadline_at=now(deadline)))
        run_signals.send_later(connection, seqs, undo_reasons.DEADLINE, deadline)
    deliveries.add_new(connection, [handler_id], priority, seqs)
    return {Lane(handler_id, level_of(priority))}


def after_end(connection: Connection, branch: StoredRun) -> set[Lane]:
    """In the transaction that ends a branch: the next takes its slot, or the last wakes the parent."""
    fork = {"parent": branch.parent_seq, "at_position": branch.fork_position}
    is_awaited = _TAKE_TURN.rows_later(connection, **fork)
    reason, waits_for = _STANDING.rows(connection, parent=branch.parent_seq)[0]
    if branch.fork_limit is not None:
        after = branch.fork_index if reason is None else -1
        if lanes := _admit(connection, fork, 1, undoing=reason is not None, after=after):
            return lanes
    if waits_for != FOR_BRANCHES or not is_awaited[0][0] or _UNDER_WAY.rows(connection, **fork, size=1):
        return set()
    return run_signals.wake(connection, [branch.parent_seq or 0])


def any_under_way(connection: Connection, parent: int, position: int) -> bool:
    """If so, the last of them sees what this transaction has done, and wakes the parent."""
    _AWAIT.send(connection, parent=parent, at_position=position)
    return bool(_UNDER_WAY.rows(connection, parent=parent, at_position=position, size=1))


_RESULTS = select(r.fork_position, r.result, r.result_unset, r.held_emits).where(
    r.parent_seq == _PARENT, r.result.is_not(None)
)
_RESULTS_BETWEEN = Statement(
    _RESULTS.where(r.fork_position.between(bindparam("first"), bindparam("last"))).order_by(
        r.parent_seq, r.fork_position, r.fork_index
    )
)


def results(connection: Connection, parent: int, position: int | None) -> dict[int, list[BranchResult]]:
    """Of the branches that have succeeded, in one fork or all, in order. One that is undone keeps its result."""
    found = defaultdict(list)
    for at, *result in _RESULTS_BETWEEN.rows(connection, parent=parent, first=position or 0, last=position or _ALL):
        found[at].append(BranchResult._make(result))
    return dict(found)


_IS_OF_WORKFLOW = Statement(select(r.step_name.is_(None) & IS_OF_NAMED_WORKFLOW).where(_OF_FORK, r.fork_index == 0))


def are_of_workflow(connection: Connection, parent: int, position: int, workflow_names: Sequence[str]) -> bool:
    """Whether a fork's branches, if it has any, are runs of the workflow that has or had one of these names."""
    rows = _IS_OF_WORKFLOW.rows(connection, parent=parent, at_position=position, names=list(workflow_names))
    return all(is_of_it for (is_of_it,) in rows)


def _over(status: str, error: str) -> dict[str, Any]:
    return {"status": status, "finished_at": now(), "error": error}


def stop_all(connection: Connection, parent: int, positions: Collection[int]) -> set[Lane]:
    """For a run that is being undone: its branches stop at their next step, and the queued ones never begin."""
    for position in positions:
        _TAKE_TURN.rows_later(connection, parent=parent, at_position=position)
    reason = undo_reasons.WITH_ITS_PARENT
    unbegun = update(runs).where(_OPEN, QUEUED, r.undo_reason.is_(None))
    connection.execute(unbegun.values(undo_reason=reason, **_over("compensated", reason)), {"parent": parent})
    return run_signals.stop_branches(connection, parent)


def undo_finished(
    connection: Connection, parent: int, position: int, limit: int | None, *, has_work: bool
) -> set[Lane]:
    """Have a fork's successful branches undo themselves, as many at a time as they ran."""
    fork, reason = {"parent": parent, "at_position": position}, undo_reasons.WITH_ITS_PARENT
    _TAKE_TURN.rows_later(connection, **fork)
    succeeded = update(runs).where(_OF_FORK, r.status.concat("") == "succeeded").values(undo_reason=reason)
    reopened = {"status": "queued", "finished_at": None}
    connection.execute(succeeded.values(reopened if has_work else _over("compensated", reason)), fork)
    room = _ALL if limit is None else limit - len(_UNDER_WAY.rows(connection, **fork, size=limit))
    return _admit(connection, fork, room, undoing=True) if room > 0 else set()


def discard_queued(connection: Connection, parent: int, detail: str) -> None:
    connection.execute(update(runs).where(_OPEN, QUEUED).values(_over("discarded", detail)), {"parent": parent})


def below(connection: Connection, seq: int, positions: Collection[int] | None = None) -> list[int]:
    """A run's branches at any depth, also those that are over. With `positions`, only of those forks."""
    nearest = select(r.seq).where(
        r.parent_seq == seq, true() if positions is None else among(r.fork_position, positions)
    )
    found: list[int] = []
    level = connection.scalars(nearest).all()
    while level:
        found += level
        level = connection.scalars(select(r.seq).where(among(r.parent_seq, level))).all()
    return found


def steps_in_doubt(connection: Connection, seq: int) -> Sequence[str]:
    """The names of those in a run's branches."""
    query = select(s.name).where(among(s.run_seq, below(connection, seq)), s.status.in_(IN_DOUBT))
    return sorted(set(connection.scalars(query)))


def reflect_in_parents(connection: Connection, seqs: Collection[int]) -> None:
    """After these runs have stopped for a person, or been let go on."""
    parents = select(r.parent_seq).where(among(r.seq, seqs), r.parent_seq.is_not(None))
    for parent in sorted(set(connection.scalars(parents))):
        if run_signals.lock(connection, parent) is not None:
            reflect_branches(connection, parent)


def reflect_branches(connection: Connection, seq: int) -> None:
    """A run that waits for its branches is held or failed while one of them is. Its delivery must be locked."""
    reason, waits_for = _STANDING.rows(connection, parent=seq)[0]
    if waits_for != FOR_BRANCHES:
        return
    first_stuck = select(r.status, r.id, r.error).where(_OPEN, NEEDS_A_PERSON).limit(1)
    status, error = "running" if reason is None else "compensating", None
    if stuck := connection.execute(first_stuck, {"parent": seq}).first():
        status, error = stuck.status, f"its branch {stuck.id} is {stuck.status}: {stuck.error}"
    connection.execute(update(runs).where(r.seq == seq).values(status=status, error=error))
    reflect_in_parents(connection, [seq])
