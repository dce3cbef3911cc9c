"""Compensates a run's finished steps, last first, and ends it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celerybus.engine import verdicts
from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.model import payloads
from celerybus.model.outcomes import Outcome, Skip
from celerybus.model.raised import is_a
from celerybus.store import runs
from celerybus.store.runs import StepStatus
from celerybus.workflows.journal import Entry, Journal
from celerybus.workflows.step import Step, StepContext

SKIPPED = "skipped: "  # begins the reason of a run that is undone without having failed


def undo(attempt: Attempt, declared: Declarations, journal: Journal, finished: Sequence[tuple[Step, Entry]]) -> None:
    attempt.close_transaction()
    attempt.is_in_started_step = False
    attempt.retry = attempt.handler.retry
    reason = journal.undo_reason or ""
    if any(record.status == StepStatus.SLEEPING for record in journal.run.steps.values()):
        attempt.commit_alone(lambda connection: runs.begin_undo(connection, journal.run.seq, reason))
    for step, entry in reversed(finished):
        if step.compensate is not None and entry.record.status == StepStatus.DONE:
            result = step.result_of(entry.record)  # the workflow may have changed the one that it was given
            context = StepContext(attempt, declared, f"{entry.key}-undo")
            attempt.part = f"undoing {step.name}"
            step.in_transaction(
                attempt, step.compensate, partial(_compensate, context, journal, step.compensate, entry, result)
            )

    attempt.part = None
    attempt.outcome = Outcome.SKIPPED if reason.startswith(SKIPPED) else Outcome.UNDONE
    attempt.detail = reason.removeprefix(SKIPPED)
    for record in journal.run.steps.values():
        if record.status in (StepStatus.FAILED, StepStatus.UNKNOWN) and record.result:
            attempt.traceback = payloads.decode(record.result)
        if record.status in runs.IN_DOUBT:
            attempt.detail += f"; {record.name} was not undone, and its outcome is unknown"
    attempt.finish()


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
