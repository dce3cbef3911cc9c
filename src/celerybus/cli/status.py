"""`status`, `health` and `subscribers`."""

from collections.abc import Sequence

import click

from celerybus.cli import output
from celerybus.cli.application import command_line, pass_operations
from celerybus.cli.exits import Exit
from celerybus.cli.output import Cell, relative, state, styled
from celerybus.cli.parameters import json_option, length
from celerybus.cli.tables import number
from celerybus.operations import Kind, Operations, Unavailable
from celerybus.operations.problems import CODES
from celerybus.operations.values import HandlerStatus, LevelStatus, Problem, Status
from celerybus.operations.words import span

_COUNTS = [
    "New events>",
    "Delayed events>",
    "Waiting>",
    "Oldest>",
    "Running>",
    "Retrying>",
    "Scheduled>",
    "Blocked>",
    "Failed>",
]

_max_wait = click.option(
    "--max-wait", type=length, help="Due work that has waited longer is an error, even while it moves."
)


@click.command()
@_max_wait
@json_option
@pass_operations
def status(operations: Operations, max_wait: float | None, json: bool) -> None:
    """Show backlogs, failures, workers and beats, and say what is wrong."""
    found = operations.status(max_wait=max_wait)
    if json:
        output.as_json(found)
        return
    for section in (_levels, _all_handlers, _partitions, _processes):
        section(found)
    output.problems(found.problems)
    if not found.problems:
        output.say("All is well.", "green")
    for hint in found.hints:
        output.say(f"Hint: {hint}")
    if found.backlog.failed or found.backlog.retrying:
        output.note(f"See why: {command_line('failures')}")


@click.command()
@_max_wait
@click.option("--strict", is_flag=True, help="Take warnings for errors.")
@click.option("--ignore", multiple=True, type=click.Choice(CODES), help="Leave out a kind of problem. Repeatable.")
@json_option
@pass_operations
def health(operations: Operations, max_wait: float | None, strict: bool, ignore: Sequence[str], json: bool) -> None:
    """Exit with 0 if work is getting done, 1 if not, and 3 if the database is away."""
    try:
        problems = [each for each in operations.status(max_wait=max_wait).problems if each.code not in ignore]
    except Unavailable as error:
        if json:
            output.as_json({"healthy": False, "problems": [Problem("error", "database", str(error))]})
        raise
    healthy = not any(strict or problem.severity == "error" for problem in problems)
    if json:
        output.as_json({"healthy": healthy, "problems": problems})
    else:
        output.say("Healthy." if healthy else "Not healthy.", "green" if healthy else "bold red")
        output.problems(problems)
    if not healthy:
        raise click.exceptions.Exit(Exit.NO)


@click.command()
@json_option
@pass_operations
def subscribers(operations: Operations, json: bool) -> None:
    """List the subscribers that the database knows, with their patterns and backlogs."""
    found = [handler for handler in operations.handlers() if handler.kind is Kind.SUBSCRIBER]
    if json:
        output.as_json(found)
    elif found:
        rows = ([each.name, ", ".join(each.patterns), _standing(each), *_counts(each)] for each in found)
        output.table(["Subscriber", "Subscribes to", "State", *_COUNTS], rows)
    else:
        output.say("None.")


def _counts(of: HandlerStatus | LevelStatus) -> list[Cell]:
    backlog, new = of.backlog, number(of.events.waiting, at_least=of.events.capped)
    return [
        f"{new} for {span(of.events.oldest_wait or 0)}" if new else None,
        number(of.events.scheduled, at_least=of.events.capped),
        number(backlog.waiting, at_least=backlog.capped) or styled("0", "dim"),
        None if backlog.oldest_wait is None else span(backlog.oldest_wait),
        number(backlog.running),
        styled(number(backlog.retrying), "yellow"),
        number(backlog.scheduled),
        number(backlog.blocked),
        styled(number(backlog.failed), "bold red"),
    ]


def _standing(handler: HandlerStatus) -> Cell:
    return state("paused" if handler.paused else "live" if handler.live else "no worker")


def _levels(found: Status) -> None:
    rows = ([level.name, str(level.workers), *_counts(level)] for level in found.levels)
    output.table(["Level", "Workers>", *_COUNTS], rows)
    output.say()


def _all_handlers(found: Status) -> None:
    if found.handlers:
        rows = ([each.name, each.kind, _standing(each), *_counts(each)] for each in found.handlers)
        output.table(["Handler", "Kind", "State", *_COUNTS], rows)
        output.say()


def _partitions(found: Status) -> None:
    if notable := found.partitions.notable:
        rows = (
            [
                styled("(none)", "dim") if each.value is None else each.value,
                each.handler,
                number(each.waiting),
                span(each.oldest_wait),
                span(each.held_for) if each.held_for else None,
            ]
            for each in notable
        )
        output.table(["Partition", "Handler", "Waiting>", "Oldest>", "Held for>"], rows)
        output.say()


def _processes(found: Status) -> None:
    if found.processes:
        rows = (
            [
                each.role,
                each.host,
                str(each.pid),
                relative(each.started_at),
                number(each.children),
                "all" if len(each.levels) == len(found.levels) else ", ".join(each.levels),
            ]
            for each in found.processes
        )
        output.table(["Process", "Host", "PID>", "Started>", "Children>", "Levels"], rows)
        output.say()
