"""`tail`: events as they happen."""

import time
from contextlib import suppress

import click

from celerybus.cli import output
from celerybus.cli.application import pass_operations
from celerybus.cli.output import joined, styled
from celerybus.cli.text import clipped, compact
from celerybus.operations import Operations, Unavailable
from celerybus.operations.values import EventRecord

_PAUSE = 0.2


@click.command()
@click.argument("pattern", default="*")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after this many.")
@click.option("--json", "json", is_flag=True, help="Print one JSON object on each line.")
@pass_operations
def tail(operations: Operations, pattern: str, count: int | None, json: bool) -> None:
    """Print events as they happen. PATTERN is a name, or one such as 'order.*'."""
    poll = operations.follow(pattern)
    output.note(f"Waiting for {'events' if pattern == '*' else pattern}. Press Ctrl-C to stop.")
    printed, away = 0, False
    with suppress(KeyboardInterrupt):
        while True:
            try:
                events, away = poll(), False
            except Unavailable as error:
                if not away:
                    output.note(f"{error} Waiting for it.")
                events, away = [], True
            for event in events:
                _print(event, json)
                if (printed := printed + 1) == count:
                    return
            if not events:
                time.sleep(_PAUSE)


def _print(event: EventRecord, json: bool) -> None:
    if json:
        output.as_json(event, indent=None)
        return
    ids = f"{event.id}, caused by {event.causation_id}" if event.causation_id else event.id
    at = f"{event.created_at.astimezone():%H:%M:%S.%f}"[:-3]
    output.say(joined(at, styled(event.name, "bold"), clipped(compact(event.data), 500), styled(ids, "dim")))
