"""Compensates a run's finished steps and branches, last first."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection

from celerybus.engine import verdicts
from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.engine.functions import is_async
from celerybus.model.outcomes import Skip
from celerybus.model.raised import is_a
from celerybus.store import runs, waits
from celerybus.store.runs import StepStatus
from celerybus.workflows import branching
from celerybus.workflows.fork import Fork
from celerybus.workflows.history import Entry
from celerybus.workflows.journal import Journal
from celerybus.workflows.step import Step, StepContext


def undo(
    attempt: Attempt,
    declared: Declarations,
    journal: Journal,
    finished: Sequence[tuple[Step | Fork, Entry]],
    after_a_join: Container[int],
) -> None:
    attempt.close_transaction()
    attempt.is_in_started_step = False
    attempt.retry = attempt.handler.retry
    if any(record.status in runs.PAUSES for record in journal.run.steps.values()):
        journal.coordinate(partial(_end_pause, journal))
    branching.stop_family(journal, [entry for each, entry in finished if isinstance(each, Fork)])
    fork_positions = {entry.position for each, entry in finished if isinstance(each, Fork)}
    side_by_side: list[tuple[Fork, Entry]] = []  # spawned with nothing between them, and so undone together
    for each, entry in reversed(finished):
        is_done = entry.record.status == StepStatus.DONE
        if isinstance(each, Fork):
            if is_done:
                side_by_side.append((each, entry))
            if entry.position in after_a_join or entry.position - 1 not in fork_positions:
                attempt.part = None
                branching.undo(journal, side_by_side)
                side_by_side = []
        elif is_done and each.compensate is not None:
            attempt.continue_where(is_async=is_async(each.compensate))
            result = each.result_of(entry.record)  # the workflow may have changed the one that it was given
            context = StepContext(attempt, declared, f"{entry.key}-undo")
            attempt.part = f"undoing {each.name}"
            each.in_transaction(
                attempt, each.compensate, partial(_compensate, context, journal, each.compensate, entry, result)
            )
    attempt.part = None


def _end_pause(journal: Journal, connection: Connection) -> None:
    runs.begin_undo(connection, journal.run.seq, journal.undo_reason or "")
    waits.end_all(connection, [journal.run.seq])


def _compensate(
    context: StepContext, journal: Journal, function: Callable[..., Any], entry: Entry, result: object
) -> None:
    attempt = context._attempt
    try:
        context._call(function, context, result)
    except BaseException as error:
        if not all(is_a(each, Skip) for each in verdicts.inside(attempt, error)):
            raise
        attempt.close_transaction()  # there is nothing to undo; the earlier steps still are
    journal.commit(entry.having(StepStatus.COMPENSATED, entry.record.result))
