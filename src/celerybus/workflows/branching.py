"""Spawning branches, waiting for them, and undoing them."""

import json
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.model import payloads, undo_reasons
from celerybus.model.causes import Cause
from celerybus.model.durations import LONGEST
from celerybus.model.errors import BusError
from celerybus.model.names import digest
from celerybus.origins import Origin, id_of
from celerybus.store import branches, run_signals, runs
from celerybus.store.branches import NewBranch, NewFork
from celerybus.store.runs import StepStatus
from celerybus.workflows.fork import Fork
from celerybus.workflows.history import Entry
from celerybus.workflows.journal import Journal
from celerybus.workflows.signals import for_a_fix
from celerybus.workflows.step import Step


def spawn(attempt: Attempt, declared: Declarations, journal: Journal, fork: Fork, entry: Entry) -> Entry:
    origin = Origin(Cause.load(journal.run.cause), attempt.priority, (attempt.handler.id, entry.key))
    with for_a_fix():
        new = [_branch(fork, index, origin, _id_of(journal.run.id, entry, index)) for index in range(len(fork.calls))]
    attempt.restart_time_limit()

    def add(connection: Connection) -> None:
        if isinstance(target := fork.target, Step):
            made = NewFork(entry.position, attempt.handler.id, attempt.priority, fork.limit, target.name, None, new)
        else:
            handler_id = id_of(connection, declared.handlers, target)
            priority = target.options.priority or attempt.priority
            made = NewFork(entry.position, handler_id, priority, fork.limit, None, target.deadline, new)
        journal.wake(branches.add(connection, journal.run, made))

    entry = entry.having(StepStatus.DONE)
    journal.commit_alone(entry, also=add)
    return entry


def _id_of(parent_id: str, entry: Entry, index: int) -> str:
    """The same if a restored backup has it spawned again, and so are the keys that its steps give to providers."""
    return parent_id[:-16] + digest(parent_id, entry.position, index)[:16]


def _branch(fork: Fork, index: int, origin: Origin, run_id: str) -> NewBranch:
    """Each has a lineage of its own, or what two of them send alike would be taken for one notification."""
    cause = origin.handed_on(fork.name, index, origin, index).dump()
    if not isinstance(fork.target, Step):
        call = fork.target.pack(fork.calls[index], fork.named)
        return NewBranch(run_id, cause, _marked(call.arguments), call.unset, call.defaults)
    shown = "{}"  # a step is given its arguments by a replay of its parent, so these are only for people
    with suppress(BusError):
        shown = payloads.encode(fork.target.by_parameter(fork.calls[index]))
    return NewBranch(run_id, cause, _marked(shown))


def _marked(arguments: str) -> str:
    return json.dumps({runs.BRANCH_MARK: None})[:-1] + ("}" if arguments == "{}" else f",{arguments[1:]}")


def park_while_under_way(journal: Journal, entry: Entry) -> None:
    seq = journal.run.seq

    def must_wait(connection: Connection) -> bool:
        if not branches.any_under_way(connection, seq, entry.position):
            return False
        branches.reflect_branches(connection, seq)
        return True

    journal.park(run_signals.FOR_BRANCHES, LONGEST, must_wait)


def stop_family(journal: Journal, forks: Sequence[Entry]) -> None:
    """For a run that is being undone: stop its branches and, if it is one, the runs above it with all theirs."""
    run = journal.run
    positions = [entry.position for entry in forks if entry.record.status == StepStatus.DONE]

    def stop_parent(connection: Connection) -> None:
        if run.parent_seq is not None and not runs.is_being_undone(connection, run.parent_seq):
            reason = undo_reasons.from_branch(run.id, journal.undo_reason or "")
            journal.wake(run_signals.cancel(connection, run.parent_seq, reason, journal.failure) or ())

    if run.parent_seq is not None and journal.undo_reason != undo_reasons.WITH_ITS_PARENT:
        journal.coordinate(stop_parent)
    if positions:
        journal.coordinate(lambda connection: journal.wake(branches.stop_all(connection, run.seq, positions)))


def undo(journal: Journal, forks: Sequence[tuple[Fork, Entry]]) -> None:
    """Side by side. A branch that was in its last step may still succeed, so each is reopened until it is quiet."""
    while forks := [(fork, entry) for fork, entry in forks if not _undo_or_reopen(journal, fork, entry)]:
        park_while_under_way(journal, forks[-1][1])  # which is likely to be the last to end


def _undo_or_reopen(journal: Journal, fork: Fork, entry: Entry) -> bool:
    """Whether it is undone."""
    this = journal.run.seq, entry.position
    has_work = not isinstance(fork.target, Step) or fork.target.compensate is not None
    is_under_way = True

    def reopen(connection: Connection) -> None:
        nonlocal is_under_way
        journal.wake(branches.undo_finished(connection, *this, fork.limit, has_work=has_work))
        is_under_way = branches.any_under_way(connection, *this)

    journal.coordinate(reopen)
    if not is_under_way:
        journal.commit_alone(entry.having(StepStatus.COMPENSATED))
    return not is_under_way
