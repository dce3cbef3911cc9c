"""`erase`: one person's data, wherever the bus keeps it."""

import sys
from contextlib import nullcontext, redirect_stdout

import click

from celerybus.cli import output
from celerybus.cli.application import pass_operations
from celerybus.cli.confirming import confirm
from celerybus.cli.exits import Exit
from celerybus.cli.parameters import confirmation_options, json_option, length
from celerybus.erasure.report import Erasure, Unfinished
from celerybus.operations import Operations
from celerybus.operations.words import listed, several

_MOST_LISTED = 50
_WAIT_AFTER_ENDING = 10.0


@click.command()
@click.argument("terms", metavar="ID_OR_ADDRESS...", nargs=-1, required=True)
@click.option("--end-unfinished", is_flag=True, help="End the work that still needs the data. Runs undo their steps.")
@click.option("--wait", type=length, help="How long to wait for work under way. Default: 10s if ending it, else 0s.")
@confirmation_options
@json_option
@pass_operations
def erase(
    operations: Operations,
    terms: tuple[str, ...],
    end_unfinished: bool,
    wait: float | None,
    yes: bool,
    dry_run: bool,
    json: bool,
) -> None:
    """Erase one person's data, by their ids and addresses.

    Give a short number with its field, as in customer_id=42. Exits with 1 while any of the data is left.
    """
    operations.now()  # fails as other commands do, if the database is away or has no tables
    report = operations.bus.erase(*terms, dry_run=True)
    if dry_run and json:
        output.as_json(report)
        return
    with redirect_stdout(sys.stderr) if json else nullcontext():
        if _in_words(report) or report.unfinished:
            _ask(report, end_unfinished, yes, dry_run)
            patience = _WAIT_AFTER_ENDING * end_unfinished if wait is None else wait
            report = operations.bus.erase(*terms, end_unfinished=end_unfinished, wait=patience)
            _tell(report, end_unfinished)
        else:
            output.say("Nothing holds these ids or addresses.")
            if dry_run:
                return
            report.is_purged = operations.bus.runtime.database.purge_unused_space()  # of what has been pruned
        if not report.is_purged:
            output.say("The SQLite file was in use, so its unused space may keep the text. Run this again.", "yellow")
    if json:
        output.as_json(report)
    if report.unfinished or not report.is_purged:
        raise click.exceptions.Exit(Exit.NO)


def _in_words(report: Erasure) -> str:
    counts = {"event": report.events, "notification": report.notifications, "run": report.runs, "tick": report.ticks}
    counts["other mention"] = report.traces
    return ", ".join(several(number, noun) for noun, number in counts.items() if number)


def _ask(found: Erasure, end_unfinished: bool, yes: bool, dry_run: bool) -> None:
    details = [listed([f"{name} ({number:,})" for name, number in found.by_name.items()], 10)] if found.by_name else []
    if found.unfinished:
        _list(found.unfinished)
        details.append(
            "It will end the unfinished work above, and erase that too. Runs undo their steps first."
            if end_unfinished
            else "The unfinished work above keeps its data. --end-unfinished ends it."
        )
    confirm(f"This will erase {_in_words(found) or 'nothing that is finished'}, for good.", yes, dry_run, details)


def _tell(report: Erasure, end_unfinished: bool) -> None:
    ended = f" Ended {several(len(report.ended), 'piece')} of unfinished work." if report.ended else ""
    output.say(f"Erased {_in_words(report) or 'nothing'}.{ended}")
    if not report.unfinished:
        return
    _list(report.unfinished)
    output.note(f"Run this again once that is over{'' if end_unfinished else ', or add --end-unfinished'}.")
    if any(each.kind == "run" and each.state in ("held", "failed") for each in report.unfinished):
        output.note("A run that is held or failed waits for a person to retry, cancel or discard it.")


def _about(work: Unfinished) -> str:
    if work.is_shared:
        return "other people too"
    return "the person" if work.is_mentioned else "what came of their data"


def _list(work: list[Unfinished]) -> None:
    output.say("Unfinished work needs the data:", "yellow")
    rows = [
        (each.kind, each.id, each.name, each.handler, output.state(each.state), _about(each))
        for each in work[:_MOST_LISTED]
    ]
    output.table(["KIND", "ID", "NAME", "HANDLER", "STATE", "ABOUT"], rows)
    if work[_MOST_LISTED:]:
        output.say(f"and {len(work) - _MOST_LISTED:,} more, which --json lists")
