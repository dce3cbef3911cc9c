"""What a caller is told of a run: its result, that it has failed, or that it is not over."""

from typing import Any

from celerybus.model import payloads, undo_reasons
from celerybus.model.erased import ERASED
from celerybus.model.errors import BusError, RunFailed, RunPending
from celerybus.store.run_results import Standing
from celerybus.store.run_signals import STUCK
from celerybus.workflows import stored_errors, typed
from celerybus.workflows.start import Startable


def is_settled(standing: Standing) -> bool:
    """Whether waiting longer is of no use."""
    return standing.is_over or standing.status in STUCK


def result_of(workflow: Startable, run_id: str, standing: Standing, cause: BaseException | None = None) -> Any:
    """`cause` is the exception that the run has failed or stopped for, if this process saw it."""
    status, run = standing.status, f"The run {run_id} of the {workflow}"
    if status == "succeeded":
        return _restored(workflow, run, standing)
    if standing.is_over or (is_settled(standing) and standing.undo_reason is not None):
        cancelled = undo_reasons.is_a_cancel(standing.undo_reason)
        why = standing.error if standing.is_over else f"{standing.undo_reason}; then {standing.error}"
        failed = RunFailed(f"{run} is {status}: {why}", run_id, status, cancelled)
        raise failed from (stored_errors.load(standing.failure) if cause is None else cause)
    if is_settled(standing):
        raise RunPending(f"{run} is {status}, and waits for a person: {standing.error}", run_id, status) from cause
    raise pending(workflow, run_id, status)


def pending(workflow: Startable, run_id: str, status: str) -> RunPending:
    return RunPending(f"The run {run_id} of the {workflow} is still {status}. Workers go on with it.", run_id, status)


def _restored(workflow: Startable, run: str, standing: Standing) -> Any:
    if standing.result == ERASED:
        raise BusError(f"{run} has succeeded, but its result has been erased.")
    if standing.is_pruned:
        raise BusError(f"{run} has succeeded, but so long ago that its result has been pruned.")
    if standing.result_problem:
        raise BusError(f"{run} has succeeded, but its result could not be stored. {standing.result_problem}")
    if standing.result is None and workflow.function.__annotations__.get(typed.RETURN, "") not in (None, "None"):
        raise BusError(f"{run} has succeeded, but under a release of celerybus that stored no results.")
    decoded = payloads.decode(standing.result or "null")
    return None if decoded is None else typed.restore(workflow.function, typed.RETURN, decoded, standing.result_unset)
