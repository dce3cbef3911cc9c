"""The commands that list and search."""

from contextlib import suppress
from typing import Any

import click

from celerybus.cli import output, tables
from celerybus.cli.application import command_line, pass_operations, quiet_imports
from celerybus.cli.exits import Exit
from celerybus.cli.paging import listing_options, show_listing
from celerybus.cli.parameters import handler_option, json_option
from celerybus.model.errors import BusError
from celerybus.operations import Operations, values


@click.command()
@click.argument("name", metavar="[PATTERN]", required=False)
@click.option("--id", "reference", metavar="ID", help="The value of an id or *_id field of the payload.")
@listing_options
@pass_operations
def events(operations: Operations, /, **options: Any) -> None:
    """List events, newest first. PATTERN is a name, or one such as 'order.*'."""
    show_listing(operations.events, tables.events, **options)


@click.command()
@handler_option
@click.option("--state", type=click.Choice(values.STATES, case_sensitive=False))
@listing_options
@pass_operations
def deliveries(operations: Operations, /, **options: Any) -> None:
    """List deliveries, each with its last error."""
    show_listing(operations.deliveries, tables.deliveries, **options)


@click.command()
@click.option("--status", "--state", type=click.Choice(values.NOTIFICATION_STATUSES, case_sensitive=False))
@click.option("--to", metavar="RECIPIENT")
@click.option("--resource", "--id", "resource_id", metavar="ID")
@click.option("--template", metavar="NAME")
@click.option("--channel", metavar="NAME")
@listing_options
@pass_operations
def notifications(operations: Operations, /, **options: Any) -> None:
    """List notifications, sent or not."""
    show_listing(operations.notifications, tables.notifications, **options)


@click.command()
@click.argument("workflow", required=False)
@click.option("--status", "--state", type=click.Choice(values.RUN_STATUSES, case_sensitive=False))
@click.option("--key", metavar="KEY")
@listing_options
@pass_operations
def runs(operations: Operations, /, **options: Any) -> None:
    """List the runs of workflows."""
    show_listing(operations.runs, tables.runs, **options)


@click.command()
@click.argument("job", required=False)
@listing_options
@pass_operations
def ticks(operations: Operations, /, **options: Any) -> None:
    """List the ticks of jobs, with their results."""
    show_listing(operations.ticks, tables.ticks, **options)


@click.command()
@json_option
@pass_operations
def jobs(operations: Operations, json: bool) -> None:
    """List jobs, with the last result and the next tick of each."""
    with suppress(BusError), quiet_imports():  # for `max_runs`; broken code must not hide the rest
        operations.bus.runtime.discover()
    found = operations.jobs()
    if json:
        output.as_json(found)
    elif found:
        tables.jobs(found)
    else:
        output.say("None.")


@click.command()
@handler_option
@json_option
@pass_operations
def failures(operations: Operations, handler: str | None, json: bool) -> None:
    """List failed and retrying deliveries, grouped by error."""
    groups = operations.failures(handler)
    if json:
        output.as_json(groups)
    elif groups:
        tables.failures(groups)
        output.note(f"See a traceback: {command_line('show', groups[0].example)}")
        retrying = [] if groups[0].failed else ["--state", "retrying"]
        output.note(f"Retry a group:   {command_line('retry', groups[0].id, *retrying)}")
    else:
        output.say("Nothing is failing.")


@click.command()
@click.argument("text", metavar="ID")
@json_option
@pass_operations
def search(operations: Operations, text: str, json: bool) -> None:
    """Find events by an id in their payload, and notifications and runs that go with it.

    ID may also be a recipient, a run's key, or any id that celerybus has printed.
    """
    found = operations.search(text)
    everything: list[values.Subject] = [*found.events, *found.notifications, *found.runs, *found.ticks]
    if json:
        output.as_json(everything)
    elif not everything:
        output.say(f"Nothing has the id {text}. Events are found by their payload's id and *_id fields.")
    else:
        for title in ("events", "notifications", "runs", "ticks"):
            if items := getattr(found, title):
                output.say(title.capitalize(), "bold underline")
                getattr(tables, title)(items)
                output.say()
        output.note(f"The whole story: {command_line('show', (found.events[::-1] or everything)[0].id)}")
    if found.truncated:
        output.note("These are only the newest. `events --id`, `notifications` and `runs --key` list them all.")
    if not everything:
        raise click.exceptions.Exit(Exit.NOT_FOUND)
