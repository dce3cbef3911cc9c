"""Cancelling a run or a delayed event."""

from collections.abc import Iterable

from celerybus.model import undo_reasons
from celerybus.model.errors import BusError
from celerybus.model.names import checked_key, digest
from celerybus.operations import records, stories
from celerybus.operations.directory import Directory
from celerybus.operations.values import UNFINISHED_STATES, Cancellation
from celerybus.store import cancels, run_signals
from celerybus.store.operating import doubts, listing, mending, subjects
from celerybus.store.operating.paging import AnyRow
from celerybus.store.runs import StepStatus
from celerybus.store.tables import Kind


def preview(directory: Directory, run_id: str) -> Cancellation:
    connection, run = directory.connection, _unfinished_run(directory, run_id)
    finished = [step.name for step in subjects.steps_of(connection, [run.seq]) if step.status == StepStatus.DONE]
    family = [run.seq, *run_signals.open_branches_below(connection, [run.seq])]
    in_doubt = [records.doubt(directory, each) for each in doubts.of_runs(connection, family)]
    return Cancellation(records.name_of_run(directory, run), finished, in_doubt, _version(directory, run))


def cancel(directory: Directory, run_id: str, version: str | None) -> None:
    run = _unfinished_run(directory, run_id)
    mending.lock(directory.connection, run.handler_id, [run.seq], UNFINISHED_STATES)
    run = _unfinished_run(directory, run_id)  # as it is now that no worker can end it
    if version not in (None, _version(directory, run)):
        raise BusError(
            f"Nothing was changed: the run {run.id} has moved on since it was shown, and is now {run.status}."
        )
    run_signals.cancel(directory.connection, run.seq, undo_reasons.BY_AN_OPERATOR)


def delayed_events(directory: Directory, ids: Iterable[str]) -> dict[str, str]:
    found = (subjects.with_id(directory.connection, checked_key(each, "An id")) for each in ids)
    events = {row.seq: row for kind, row in filter(None, found) if kind is Kind.SUBSCRIBER}
    return {
        events[seq].id: f"{records.in_words(directory, Kind.SUBSCRIBER, events[seq])}, due {row.due_at:%F %T} UTC"
        for seq, row in subjects.in_outbox(directory.connection, events).items()
        if row.due_at is not None
    }


def cancel_event(directory: Directory, event_id: str) -> None:
    kind, event = stories.require(directory, checked_key(event_id, "The id"))
    if kind is not Kind.SUBSCRIBER:
        raise BusError(f"{event_id} is not an event.")
    if not cancels.cancel_event(directory.connection, event.id):
        raise BusError(
            f"Nothing was changed: the event {event.id} is not delayed, or its time has come. "
            "Its deliveries that have not started can be discarded."
        )


def _unfinished_run(directory: Directory, run_id: str) -> AnyRow:
    kind, row = stories.require(directory, checked_key(run_id, "The id"))
    if kind is not Kind.WORKFLOW:
        raise BusError(f"{run_id} is not a run. Only runs and delayed events are cancelled; other work is discarded.")
    if row.finished_at is not None:
        raise BusError(f"The run {row.id} is already over ({row.status}).")
    return row


def _version(directory: Directory, run: AnyRow) -> str:
    """A run that is under way stays the same as it takes its steps. One that has failed or been retried does not."""
    own = listing.unfinished(directory.connection, [run.handler_id], [run.seq])
    return digest(run.status, [row.due_at.timestamp() for row in own if row.standing == "failed"])[:10]
