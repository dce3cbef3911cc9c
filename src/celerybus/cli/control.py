"""The commands that change one thing."""

from collections.abc import Sequence
from typing import Any

import click

from celerybus.cli import output
from celerybus.cli.application import command_line, pass_operations, quiet_imports
from celerybus.cli.confirming import confirm
from celerybus.cli.event_data import payload_of
from celerybus.cli.parameters import length, moment, priority_option
from celerybus.model.errors import did_you_mean
from celerybus.model.names import matches
from celerybus.operations import Kind, NotFound, Operations
from celerybus.operations.values import HandlerStatus
from celerybus.operations.words import several


@click.command()
@click.argument("name")
@pass_operations
def pause(operations: Operations, name: str) -> None:
    """Hold back a subscriber, channel, job, workflow or schedule, until it is resumed."""
    if schedule := _schedule_named(operations, name):
        output.say(f"The schedule {schedule} is {'now' if operations.pause_schedule(schedule) else 'already'} paused.")
        return
    changed, handler = operations.pause(name), operations.handler(name)
    output.say(f"The {handler.kind} {handler.name} is {'now' if changed else 'already'} paused.")
    if handler.backlog.running:
        output.note(f"Workers will finish the {several(handler.backlog.running, 'delivery')} that they have claimed.")


@click.command()
@click.argument("name")
@pass_operations
def resume(operations: Operations, name: str) -> None:
    """Let a paused subscriber, channel, job, workflow or schedule go on."""
    if schedule := _schedule_named(operations, name):
        told = "goes on" if operations.resume_schedule(schedule) else "was not paused"
        output.say(f"The schedule {schedule} {told}.")
        return
    handler = operations.handler(name)
    due = several(handler.backlog.waiting, "delivery", at_least=handler.backlog.capped)
    told = f"goes on, with {due} due" if operations.resume(name) else "was not paused"
    output.say(f"The {handler.kind} {handler.name} {told}.")


@click.command()
@click.argument("name")
@pass_operations
def trigger(operations: Operations, name: str) -> None:
    """Run a job or emit a schedule's event now, apart from its timetable. Prints the tick's or the event's id."""
    if schedule := _schedule_named(operations, name, Kind.JOB):
        output.say(made := operations.trigger_schedule(schedule))
    else:
        output.say(made := operations.trigger(name))
        _say_if_held_up(operations.handler(name, Kind.JOB))
    output.note(f"See how it went: {command_line('show', made)}")


@click.command()
@click.argument("any_id", metavar="ID")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first if a step is in doubt.")
@pass_operations
def cancel(operations: Operations, any_id: str, yes: bool) -> None:
    """Stop a workflow's run and undo its finished steps, or have a delayed event never be delivered."""
    if any_id.startswith("evt_"):
        operations.cancel_event(any_id)
        output.say("The event is cancelled, and will not be delivered.")
    else:
        _cancel_run(operations, any_id, yes)


def _cancel_run(operations: Operations, run: str, yes: bool) -> None:
    preview = operations.preview_cancel(run)
    if preview.doubts:
        confirm(" ".join([*preview.doubts, "Cancelling does not undo that step."]), yes)
    operations.cancel(run, preview.version)
    output.say("The run will undo its finished steps, after the one that it may be in.")
    _say_if_held_up(operations.handler(operations.story(run).deliveries[0].handler, Kind.WORKFLOW))


def _schedule_named(operations: Operations, name: str, kind: Kind | None = None) -> str | None:
    """None if the name is a handler's."""
    if (schedule := operations.schedule_meant_by(name)) is None:
        try:
            operations.handler(name, kind)
        except NotFound as error:
            raise NotFound(f"{error} No schedule has that name either.") from None
    return schedule


def _say_if_held_up(handler: HandlerStatus) -> None:
    if handler.paused:
        output.note(f"The {handler.kind} is paused, so this waits for `{command_line('resume', handler.name)}`.")
    elif not handler.live:
        output.note(f"No running worker has the {handler.kind}, so this waits for one.")


@click.command()
@click.argument("name")
@click.argument("data", metavar="[JSON | FIELD=TEXT | FIELD:=JSON]...", nargs=-1)
@priority_option
@click.option("--delay", type=length, help="Such as 90s or 1h.")
@click.option("--at", type=moment, metavar="TIME", help="Such as '2030-01-31 14:00', local unless it says otherwise.")
@click.option("--idempotency-key", metavar="KEY", help="A repeat with this key emits nothing new.")
@click.option("--correlation-id", metavar="ID")
@pass_operations
def emit(operations: Operations, /, name: str, data: Sequence[str], **options: Any) -> None:
    """Emit an event, and print its id.

    \b
    emit order.placed id=1042
    emit stock.low sku=A7 left:=3
    emit order.placed '{"id": "1042"}'
    emit order.placed - < payload.json
    """
    payload = payload_of(data)
    with quiet_imports():
        event_id = operations.emit(name, payload, **options)
    output.say(event_id)
    handlers = operations.handlers()
    known = [pattern for handler in (*handlers, *operations.bus.runtime.handlers) for pattern in handler.patterns]
    if not any(matches(pattern, name) for pattern in known):
        output.note(f"No subscriber wants {name}.{did_you_mean(name, known)}")
    elif not any(handler.live for handler in handlers):
        output.note("No worker is running, so it waits for one.")
