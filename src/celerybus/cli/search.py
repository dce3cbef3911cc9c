"""`search`: what has an id or address, and what is still open of it."""

import click
from pydantic_core import to_jsonable_python

from celerybus.cli import output, tables
from celerybus.cli.application import command_line, pass_operations
from celerybus.cli.exits import Exit
from celerybus.cli.parameters import json_option
from celerybus.cli.summary import say_summary
from celerybus.operations import NotFound, Operations, values
from celerybus.operations.failures import handler_of_group
from celerybus.operations.search import WHAT_IS_SEARCHED


@click.command()
@click.argument("text", metavar="ID")
@json_option
@pass_operations
def search(operations: Operations, text: str, json: bool) -> None:
    """Find events, notifications and runs by an id or address in them.

    ID may also be that of an event, delivery, notification, run or tick.
    """
    if handler_of_group(text) is not None:
        raise NotFound(f"{text} is a group of failures. `{command_line('deliveries', '--group', text)}` lists it.")
    found = operations.search(text)
    everything: list[values.Subject] = [*found.events, *found.notifications, *found.runs, *found.ticks]
    if json:
        output.as_json([to_jsonable_python(each) | {"matched": found.fields[each.id]} for each in everything])
    elif not everything:
        output.say(f"Nothing has the id {text}{', as far as could be searched' * bool(found.gaps)}. {WHAT_IS_SEARCHED}")
    else:
        _say_matches(found)
        say_summary(operations.answer(text).summary)
        output.note(f"The whole story: {command_line('show', (found.events[::-1] or everything)[0].id)}")
    for gap in found.gaps if json or not everything else ():
        output.note(gap)
    if found.truncated:
        output.note("Only the newest matches are listed. `events --id`, `notifications` and `runs --key` list more.")
    if not everything:
        raise click.exceptions.Exit(Exit.NOT_FOUND)


def _say_matches(found: values.Matches) -> None:
    """A table for each kind and field, so that a customer's id is not taken for an order's."""
    for kind in ("events", "notifications", "runs", "ticks"):
        items = getattr(found, kind)
        for fields in dict.fromkeys(tuple(found.fields[item.id]) for item in items):
            output.say(f"{kind.capitalize()}, by {', '.join(fields)}", "bold underline")
            getattr(tables, kind)([item for item in items if tuple(found.fields[item.id]) == fields])
            output.say()
