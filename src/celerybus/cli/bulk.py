"""The commands that change many things. Each says how many, and asks first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import click

from celerybus.cli import output
from celerybus.cli.application import command_line, pass_operations, quiet_imports
from celerybus.cli.confirming import confirm
from celerybus.cli.parameters import (
    age,
    confirmation_options,
    handler_option,
    priority_option,
    since_option,
    time,
    together,
)
from celerybus.model.errors import BusError
from celerybus.operations import Operations, Replay, Selection
from celerybus.operations.failures import handler_of_group
from celerybus.operations.mending import DISCARDABLE, RETRIABLE
from celerybus.operations.values import Count
from celerybus.operations.words import changed, left_out, listed, one_line, several, span


def _selection_options(states: Sequence[str]) -> Callable[[Any], Any]:
    return together(
        click.argument("ids", metavar="[ID]...", nargs=-1),
        handler_option,
        click.option("--all", "everything", is_flag=True, help="Those of every handler."),
        click.option(
            "--state", "states", multiple=True, type=click.Choice(states), help="Default: failed. Repeatable."
        ),
        since_option,
        confirmation_options,
    )


def _selection(ids: Sequence[str], **options: Any) -> Selection:
    groups = [each for each in ids if handler_of_group(each) is not None]
    if groups and len(ids) > 1:
        raise BusError("Give one group of failures at a time, and no other ids with it.")
    if not (ids or options["handler"] or options["everything"]):
        raise BusError("Say which deliveries: give ids, --subscriber NAME or --all.")
    return Selection(group=groups[0], **options) if groups else Selection(ids=ids, **options)


def _in_words(count: Count) -> str:
    names = [f"{name} ({number:,})" for name, number in count.by_handler.items()]
    return f"{several(count.deliveries, 'delivery')} of {listed(names if names[1:] else list(count.by_handler))}"


def _details(count: Count) -> list[str]:
    errors = [f"{number:,} with {one_line(error)}" for error, number in count.by_error.items()]
    more = [f"and {several(len(errors) - 5, 'other error')}"] if errors[5:] else []
    return [_such_as(count.examples, count.deliveries), *errors[:5], *more] if count.deliveries else []


def _such_as(examples: list[str], total: int) -> str:
    return f"{'such as ' * (total > len(examples))}{'; '.join(examples)}"


def _warn_of_held(count: Count) -> None:
    for doubt in count.doubts:
        output.say(doubt, "yellow")
    if count.held_runs:
        output.say(f"{left_out(count.held_runs)} See `{command_line('runs', '--in-doubt')}`.", "yellow")


def _warn_of_half_done(count: Count) -> None:
    if count.half_done_runs:
        warning = f"Finished steps will not be undone, in {several(count.half_done_runs, 'run')}."
        output.say(f"{warning} To undo them, use `{command_line('cancel', 'RUN')}` instead.", "yellow")


@click.command()
@_selection_options(RETRIABLE)
@pass_operations
def retry(operations: Operations, /, yes: bool, dry_run: bool, **options: Any) -> None:
    """Run failed deliveries again.

    An ID is that of a delivery, event, notification, run or tick, or of a group that `failures` lists.
    With --state retrying, those that wait for their next attempt get it now.
    """
    selection = _selection(**options)
    count = operations.count_retry(selection)
    _warn_of_held(count)
    if not count.deliveries:
        output.say("Nothing to retry.")
        if (
            not selection.states
            and (later := operations.count_retry(replace(selection, states=["retrying"]))).deliveries
        ):
            output.note(f"Still retrying: {_in_words(later)}. To run them now, add --state retrying.")
        return
    if count.doubts:
        output.say("A retry runs that step again. Ask the provider first.", "yellow")
    unasked = bool(selection.ids) and not count.doubts
    confirm(f"This will retry {_in_words(count)}.", yes or unasked, dry_run, _details(count))
    with output.progress("Retrying", count.deliveries) as advance:
        done = operations.retry(count, advance)
    output.say(changed("Retried", done, count.deliveries))


@click.command()
@_selection_options(DISCARDABLE)
@pass_operations
def discard(operations: Operations, /, yes: bool, dry_run: bool, **options: Any) -> None:
    """Give up on deliveries, so that they never run.

    An ID is that of a delivery, event, notification, run or tick, or of a group that `failures` lists.
    A delivery that is running is left alone. A delayed event, which has no deliveries yet, is cancelled.
    """
    selection = _selection(**options)
    count = operations.count_discard(selection)
    is_narrowed = selection.handler or selection.states or selection.since  # a cancel holds for every subscriber
    delayed = {} if is_narrowed else operations.delayed_events(selection.ids)
    _warn_of_held(count)
    if not count.deliveries and not delayed:
        output.say("Nothing to discard.")
        return
    _warn_of_half_done(count)
    plans = [f"cancel {several(len(delayed), 'delayed event')}"] if delayed else []
    plans += [f"discard {_in_words(count)}"] if count.deliveries else []
    confirm(f"This will {' and '.join(plans)}.", yes, dry_run, [*delayed.values(), *_details(count)])
    for event_id in delayed:
        operations.cancel_event(event_id)
        output.say(f"Cancelled {event_id}.")
    if count.deliveries:
        with output.progress("Discarding", count.deliveries) as advance:
            done = operations.discard(count, advance)
        output.say(changed("Discarded", done, count.deliveries))


@click.command()
@click.argument("subscriber")
@click.argument("ids", metavar="[EVENT_ID]...", nargs=-1)
@click.option("--event", "name", metavar="PATTERN", help="Only events with this name or pattern.")
@click.option("--id", "reference", metavar="ID", help="Only events with this top-level id, exactly as spelt.")
@click.option("--field", metavar="NAME", help="Only if that id is in this field, such as order_id.")
@since_option
@click.option("--until", type=time, help="How long ago, or a date and time.")
@click.option("--missed", is_flag=True, help="Only events that it has never handled.")
@priority_option
@confirmation_options
@pass_operations
def replay(operations: Operations, /, yes: bool, dry_run: bool, **options: Any) -> None:
    """Give past events to one subscriber, a new one too.

    It runs again for events that it has handled, unless --missed is given. It sends no notification twice.
    """
    with quiet_imports():
        count = operations.plan_replay(Replay(**options))
    if not count.events:
        output.say("Nothing to replay. No retained event matches, other than any on their way to it or failed there.")
        return
    repeats = f" It has handled {count.handled:,} of them before; --missed leaves those out." if count.handled else ""
    plan = f"This will replay {several(count.events, 'event')} to {count.subscriber}.{repeats}"
    confirm(plan, yes, dry_run, [_such_as(count.examples, count.events)])
    with output.progress("Replaying", count.events) as advance:
        done = operations.replay(count, advance)
    output.say(changed("Replayed", done, count.events, "event"))


@click.command()
@click.option("--older-than", type=age, help="Such as 12h or 30d. Default: bus_retention.")
@confirmation_options
@pass_operations
def prune(operations: Operations, older_than: float | None, yes: bool, dry_run: bool) -> None:
    """Delete old finished work now. Whatever is unfinished or failed stays."""

    def in_words(counts: dict[str, int]) -> str:
        return ", ".join(several(number, noun) for noun, number in counts.items() if number) or "nothing"

    counted_at, most = operations.now(), operations.count_prune(older_than)
    if not any(most.values()):
        output.say("Nothing is old enough to prune.")
        return
    kept = operations.bus.runtime.settings.retention if older_than is None else older_than
    confirm(f"This will delete finished work older than {span(kept)}: up to {in_words(most)}.", yes, dry_run)
    kept += max(0, (operations.now() - counted_at).total_seconds())  # what came of age meanwhile was not counted
    with output.progress("Pruning", sum(most.values())) as advance:
        pruned = operations.prune(kept, advance)
    output.say(f"Deleted {in_words(pruned)}.")


@click.command()
@click.argument("name")
@click.argument("pattern", required=False)
@confirmation_options
@pass_operations
def retire(operations: Operations, name: str, pattern: str | None, yes: bool, dry_run: bool) -> None:
    """Forget a subscriber or job that the code no longer has, or one of a subscriber's patterns.

    Without PATTERN, its unfinished deliveries are discarded.
    """
    count = operations.count_retire(name, pattern)
    what = name if pattern is None else f"the subscription of {name} to {pattern}"
    _warn_of_held(count)
    _warn_of_half_done(count)
    confirm(f"This will retire {what}, and discard {several(count.deliveries, 'delivery')}.", yes, dry_run)
    with output.progress("Discarding", count.deliveries) as advance:
        done = operations.retire(name, pattern, advance, count)
    output.say(f"Retired {what}, and discarded {several(done, 'delivery')}.")
    if pattern is None and (rest := operations.count_discard(Selection(handler=name, states=DISCARDABLE)).deliveries):
        output.note(f"It has {several(rest, 'delivery')} left, which came later. Run this again for those.")
