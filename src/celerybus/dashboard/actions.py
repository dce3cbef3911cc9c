"""What the buttons do. An action returns what it did, or a question that must be confirmed first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from starlette.datastructures import QueryParams

from celerybus.errors import BusError
from celerybus.operations import Operations, Replay, Selection
from celerybus.operations.values import Count
from celerybus.operations.words import several

Form = QueryParams


@dataclass(frozen=True, slots=True)
class Question:
    headline: str
    consequence: str
    button: str
    destructive: bool = False
    count: Count | None = None
    fields: dict[str, str] = field(default_factory=dict)  # to send along with the answer


def retry(operations: Operations, form: Form) -> str | Question:
    selection = _selection(form)
    if "confirmed" in form or (len(selection.ids) == 1 and selection.ids[0].startswith("dlv_")):
        return _did("Retrying", operations.retry(selection))
    consequence = "Each runs again as soon as a worker is free."
    return _about(operations.count_retry(selection), "Retry", consequence, destructive=False)


def discard(operations: Operations, form: Form) -> str | Question:
    selection = _selection(form)
    if "confirmed" in form:
        return _did("Discarded", operations.discard(selection))
    count = operations.count_discard(selection)
    consequence = "Discarded work is not done, and cannot be retried."
    if count.half_done_runs:
        runs = several(count.half_done_runs, "run")
        consequence += f" The finished steps of {runs} stay as they are; to undo them, cancel instead."
    return _about(count, "Discard", consequence, destructive=True)


def replay(operations: Operations, form: Form) -> str | Question:
    wanted = Replay(subscriber=form.get("name", ""), ids=[form.get("id", "")])
    if "confirmed" in form:
        return f"Replaying {several(operations.replay(wanted), 'event')} to {wanted.subscriber}."
    if not (number := operations.count_replay(wanted)):
        return f"Nothing to replay: {wanted.subscriber} has it already, or no longer subscribes to it."
    consequence = "The subscriber runs again and repeats its writes. Notifications that it has made are not repeated."
    return Question(f"Replay {several(number, 'event')} to {wanted.subscriber}?", consequence, "Replay")


def cancel(operations: Operations, form: Form) -> str | Question:
    if "confirmed" not in form:
        return Question("Cancel this run?", "Its finished steps are undone, last first.", "Cancel the run", True)
    operations.cancel(form.get("id", ""))
    return "Cancelled. A worker will undo the run's steps."


def pause(operations: Operations, form: Form) -> str:
    operations.pause(form.get("name", ""), form.get("kind"))
    return f"Paused {form['name']}. Its deliveries collect until it is resumed."


def resume(operations: Operations, form: Form) -> str:
    operations.resume(form.get("name", ""), form.get("kind"))
    return f"Resumed {form['name']}."


def trigger(operations: Operations, form: Form) -> str:
    operations.trigger(form.get("name", ""))
    return f"Added a tick of {form['name']} for now."


ACTIONS: dict[str, Callable[[Operations, Form], str | Question]] = {
    action.__name__: action for action in (retry, discard, replay, cancel, pause, resume, trigger)
}


def _selection(form: Form) -> Selection:
    try:
        failed_by = datetime.fromisoformat(form["failed_by"]) if "failed_by" in form else None
    except ValueError:
        raise BusError("failed_by is not a time.") from None
    return Selection(
        ids=form.getlist("id"),
        handler=form.get("handler"),
        group=form.get("group"),
        everything="everything" in form,
        states=form.getlist("state"),
        failed_by=failed_by,
    )


def _about(count: Count, verb: str, consequence: str, *, destructive: bool) -> str | Question:
    if not count.deliveries:
        return _did(verb, 0)
    button = f"{verb} {several(count.deliveries, 'delivery')}"
    # What fails while the person reads the question is no part of their answer.
    return Question(f"{button}?", consequence, button, destructive, count, {"failed_by": count.at.isoformat()})


def _did(verb: str, number: int) -> str:
    return f"{verb} {several(number, 'delivery')}." if number else "Nothing was changed: that work has moved on."
