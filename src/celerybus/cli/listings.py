"""The commands that list and search."""

from typing import Any

import click

from celerybus.cli import output, tables
from celerybus.cli.application import command_line, pass_operations
from celerybus.cli.paging import listing_options, show_listing
from celerybus.cli.parameters import handler_option, json_option
from celerybus.operations import Operations, values


@click.command()
@click.argument("name", metavar="[PATTERN]", required=False)
@click.option("--id", "reference", metavar="ID", help="An id or address in the payload, as for `search`.")
@click.option(
    "--state", type=click.Choice(values.EVENT_STATES), help="Only those that no subscriber has been given yet."
)
@click.option("-s", "--subscriber", metavar="NAME", help="Only those that it subscribes to.")
@listing_options
@pass_operations
def events(operations: Operations, /, **options: Any) -> None:
    """List events, newest first. PATTERN is a name, or one such as 'order.*'."""
    show_listing(operations.events, tables.events, **options)


@click.command()
@handler_option
@click.option("--state", type=click.Choice(values.STATES, case_sensitive=False))
@click.option("--group", metavar="ID", help="Only those of a group that `failures` lists.")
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
@click.option("--in-doubt", is_flag=True, help="Only those with a step whose outcome is unknown.")
@click.option("--parent", metavar="RUN_ID", help="The branches of this run.")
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
        output.note(f"List a group:    {command_line('deliveries', '--group', groups[0].id)}")
        retrying = [] if groups[0].failed else ["--state", "retrying"]
        output.note(f"Retry a group:   {command_line('retry', groups[0].id, *retrying)}")
    else:
        output.say("Nothing is failing.")
