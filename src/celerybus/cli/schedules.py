"""The commands for the schedules that the application has stored."""

from collections.abc import Sequence
from typing import Any

import click

from celerybus.cli import output
from celerybus.cli.application import pass_operations
from celerybus.cli.confirming import confirm
from celerybus.cli.paging import listing_options, show_listing
from celerybus.cli.text import clipped, compact
from celerybus.operations import Operations
from celerybus.operations.values import SCHEDULE_STATES, ScheduleRecord


@click.command()
@click.argument("prefix", required=False)
@click.option("--state", type=click.Choice(SCHEDULE_STATES, case_sensitive=False))
@listing_options
@pass_operations
def schedules(operations: Operations, /, **options: Any) -> None:
    """List schedules, newest first. PREFIX is the start of their names, such as digest:."""
    show_listing(operations.schedules, _table, **options)


@click.command()
@click.argument("name")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@pass_operations
def unschedule(operations: Operations, name: str, yes: bool) -> None:
    """Remove a schedule. The events that it has emitted stay."""
    schedule = operations.schedule(name)
    confirm(f"This will remove the schedule {name}, which emits {schedule.event} ({schedule.timetable}).", yes)
    operations.unschedule(name)
    output.say(f"Removed the schedule {name}.")


def _table(items: Sequence[ScheduleRecord]) -> None:
    output.table(
        ["Schedule", "Timetable", "Next tick", "Last tick", "Event", "Data", "Last error"],
        (
            [
                each.name,
                each.timetable,
                _next_tick(each),
                output.relative(each.last_tick) or "none yet",
                each.event,
                clipped(compact(each.data)),
                clipped(each.error, 200),
            ]
            for each in items
        ),
    )


def _next_tick(schedule: ScheduleRecord) -> output.Cell:
    return output.coming(schedule.next_tick) if schedule.state == "active" else output.state(schedule.state)
