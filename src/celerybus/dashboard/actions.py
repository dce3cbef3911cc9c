"""What the buttons do. An action returns a change to make, or a question that must be confirmed first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from starlette.datastructures import QueryParams

from celerybus.operations import Kind, Operations, Replay, Selection
from celerybus.operations.values import Count, ReplayCount
from celerybus.operations.words import changed, left_out, listed, several

Form = QueryParams
Change = Callable[[], str]  # returns what it did

_DOUBLE_CLICK = 2.0  # seconds


@dataclass(frozen=True, slots=True)
class Question:
    headline: str
    consequence: str
    button: str
    answer: dict[str, str]  # the fields that a yes sends, which stand for what was shown
    destructive: bool = False
    warnings: Sequence[str] = ()
    count: Count = field(default_factory=Count)


Result = str | Change | Question  # a text says why there is nothing to do


def act(operations: Operations, action: str, form: Form) -> str | Question:
    """However often a form is sent, its change is made once, and each sending gets the same answer."""
    result = ACTIONS[action](operations, form)
    if isinstance(result, str | Question):
        return result
    return operations.requests.once(f"{action}?{form}", result)


def retry(operations: Operations, form: Form) -> Result:
    def make(count: Count) -> str:
        return changed("Retrying", operations.retry(count), count.deliveries)

    if "question" in form:
        return lambda: make(operations.requests.kept(form["question"], Count))
    count = operations.count_retry(_selection(form))
    if "version" in form and not count.doubts:  # the button of one delivery
        shown = [version for each in count.versions.values() for version in each.values()] == [form["version"]]
        return lambda: make(count if shown else Count())
    consequence = "It runs again as soon as a worker is free."
    if count.doubts:
        consequence = "A retry runs that step again. Ask the provider first."
    return _about(operations, count, "Retry", consequence, destructive=bool(count.doubts))


def discard(operations: Operations, form: Form) -> Result:
    if "question" in form:
        kept = operations.requests.kept(form["question"], Count)
        return lambda: changed("Discarded", operations.discard(kept), kept.deliveries)
    count = operations.count_discard(_selection(form))
    consequence = "Discarded work is not done, and cannot be retried."
    if count.half_done_runs:
        runs = several(count.half_done_runs, "run")
        consequence += f" The finished steps of {runs} stay as they are; to undo them, cancel instead."
    return _about(operations, count, "Discard", consequence, destructive=True)


def replay(operations: Operations, form: Form) -> Result:
    if "question" in form:
        kept = operations.requests.kept(form["question"], ReplayCount)
        return lambda: changed("Replaying", operations.replay(kept), kept.events, "event")
    count = operations.plan_replay(Replay(subscriber=form.get("name", ""), ids=[form.get("id", "")]))
    if not count.events:
        return f"Nothing to replay: {count.subscriber} has it already, or no longer subscribes to it."
    consequence = "The subscriber runs again and repeats its writes. Notifications that it has made are not repeated."
    answer = {"question": operations.requests.keep(replace(count, examples=[]))}
    return Question(f"Replay {count.examples[0]} to {count.subscriber}?", consequence, "Replay", answer)


def cancel(operations: Operations, form: Form) -> Result:
    run_id = form.get("id", "")

    def make() -> str:
        operations.cancel(run_id, form["version"])
        return "Cancelled. A worker will undo the run's steps."

    if "version" in form:
        return make
    preview = operations.preview_cancel(run_id)
    consequence = f"Its finished steps are undone, last first: {listed(preview.finished_steps[::-1]) or 'none so far'}."
    warnings = [f"{doubt} Cancelling does not undo it." for doubt in preview.doubts]
    answer = {"id": run_id, "version": preview.version}
    return Question(f"Cancel {preview.run}?", consequence, "Cancel the run", answer, True, warnings)


def cancel_event(operations: Operations, form: Form) -> Result:
    event_id = form.get("id", "")

    def make() -> str:
        operations.cancel_event(event_id)
        return "Cancelled. The event will not be delivered."

    if "confirmed" in form:
        return make
    if not (event := operations.delayed_events([event_id]).get(event_id)):
        return "Nothing was changed: the event is no longer delayed."
    consequence = "No subscriber or run will ever receive it."
    return Question(f"Cancel {event}?", consequence, "Cancel the event", {"id": event_id, "confirmed": "yes"}, True)


def pause(operations: Operations, form: Form) -> Result:
    def make() -> str:
        operations.pause(form.get("name", ""), form.get("kind"))
        return f"Paused {form['name']}. Its deliveries collect until it is resumed."

    return make


def resume(operations: Operations, form: Form) -> Result:
    def make() -> str:
        operations.resume(form.get("name", ""), form.get("kind"))
        return f"Resumed {form['name']}."

    return make


def trigger(operations: Operations, form: Form) -> Result:
    name = form.get("name", "")

    def make() -> str:
        job = operations.handler(name, Kind.JOB)
        operations.trigger(name)
        if job.paused:
            return f"Added a tick of {name}. The job is paused, so it will run when you resume it."
        return f"Added a tick of {name}{' for now.' if job.live else '. It waits for a worker that has the job.'}"

    # The second click of a double click may land on the reloaded page, whose form is a new one.
    return lambda: operations.requests.once(f"trigger {name}", make, within=_DOUBLE_CLICK)


def pause_schedule(operations: Operations, form: Form) -> Result:
    def make() -> str:
        operations.pause_schedule(form.get("name", ""))
        return f"Paused {form['name']}. It emits nothing until it is resumed."

    return make


def resume_schedule(operations: Operations, form: Form) -> Result:
    def make() -> str:
        operations.resume_schedule(form.get("name", ""))
        return f"Resumed {form['name']}."

    return make


def trigger_schedule(operations: Operations, form: Form) -> Result:
    name = form.get("name", "")

    def make() -> str:
        return f"Emitted {operations.trigger_schedule(name)} for {name}."

    return lambda: operations.requests.once(f"trigger_schedule {name}", make, within=_DOUBLE_CLICK)


ACTIONS: dict[str, Callable[[Operations, Form], Result]] = {
    action.__name__: action
    for action in (
        *(retry, discard, replay, cancel, cancel_event),
        *(pause, resume, trigger, pause_schedule, resume_schedule, trigger_schedule),
    )
}


def _selection(form: Form) -> Selection:
    return Selection(
        ids=form.getlist("id"),
        handler=form.get("handler"),
        group=form.get("group"),
        everything="everything" in form,
        states=form.getlist("state"),
    )


def _about(operations: Operations, count: Count, verb: str, consequence: str, *, destructive: bool) -> str | Question:
    held = [left_out(count.held_runs)] if count.held_runs else []
    if not count.deliveries:
        return f"Nothing was changed. {held[0]}" if held else changed(verb, 0, 0)
    button = f"{verb} {several(count.deliveries, 'delivery')}"
    # Without the users' text, which must not outlive its pruning here.
    answer = {"question": operations.requests.keep(Count(count.deliveries, versions=count.versions))}
    return Question(f"{button}?", consequence, button, answer, destructive, [*count.doubts, *held], count)
