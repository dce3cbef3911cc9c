"""`show`: all that came of an event, as a tree."""

import re
from collections.abc import Sequence
from itertools import groupby

import click
from rich.text import Text
from rich.tree import Tree

from celerybus.cli import output
from celerybus.cli.application import command_line, pass_operations
from celerybus.cli.output import joined, relative, state, styled, timestamp
from celerybus.cli.parameters import json_option
from celerybus.cli.summary import say_summary
from celerybus.cli.text import clipped, compact
from celerybus.operations import NotFound, Operations
from celerybus.operations.values import Delivery, RunRecord, Story, Subject
from celerybus.operations.words import span

_TROUBLED = ("failed", "retrying")
_PACKAGE = r".*[/\\](src|site-packages)[/\\]celerybus[/\\]"
_OUR_FIRST_FRAMES = re.compile(r'(?<=call last\):\n)(  File "' + _PACKAGE + r".*\n(    .*\n)*)+(?=  File )")


@click.command()
@click.argument("any_id", metavar="ID")
@click.option("-v", "--verbose", is_flag=True, help="Show every attempt and traceback, and long data whole.")
@click.option("--page", type=click.IntRange(1), default=1, metavar="N", help="Of its effects, 60 to a page.")
@json_option
@pass_operations
def show(operations: Operations, any_id: str, verbose: bool, page: int, json: bool) -> None:
    """Tell an event's whole story: deliveries, attempts, mails, runs and the events it caused.

    ID may also be that of a delivery, notification, run or tick, or an id in an event's payload.
    """
    story = _story(operations, any_id, page)
    if json:
        output.as_json(story)
        return
    output.draw(_tree(story, verbose, ("--page", str(page + 1))))
    if story.subject.causation_id:
        output.note(f"What caused it: {command_line('show', story.subject.causation_id)}")
    if summary := story.summary:
        if summary.gaps or summary.has_stand_ins or page > 1 or story.is_cut:
            say_summary(summary)
        sends = [delivery for line in summary.notifications for delivery in line.item.deliveries]
        if failed := [
            each.id for each in (*(line.item for line in summary.loose_ends), *sends) if each.state in _TROUBLED
        ]:
            output.note(f"Try again now: {command_line('retry', *failed[:10])}")


def _story(operations: Operations, any_id: str, page: int) -> Story:
    try:
        return operations.story(any_id, page)
    except NotFound:
        found = operations.search(any_id)
        if not found.events:
            raise
    # An event's own id field comes before the others. Those that another of them caused are told in its story.
    ids = {event.id for event in found.events}
    firsts = [event for event in found.events if event.causation_id not in ids]
    newest, *others = sorted(firsts, key=lambda event: "id" not in found.fields[event.id])
    output.note(f"Found by its {', '.join(found.fields[newest.id])}.")
    if others or found.truncated or found.gaps:
        output.note(f"This is the newest story with that id. For the others: {command_line('search', any_id)}")
    return operations.story(newest.id, page)


def _tree(story: Story, verbose: bool, way_on: Sequence[str] = ()) -> Tree:
    subject = story.subject
    lines = [joined(*_heading(subject), styled(subject.id, "dim"), styled(timestamp(subject.created_at), "dim"))]
    for label, value in _facts(subject).items():
        if value not in (None, {}):
            told = value if isinstance(value, str) else compact(value)
            lines.append(styled(f"{label}: {told if verbose else clipped(told, 500)}"))
    tree = Tree(Text("\n").join(lines), guide_style="dim")

    if subject.kind == "event" and subject.cancelled_at:
        tree.add(styled(f"Cancelled at {timestamp(subject.cancelled_at)}, while it was delayed."))
    elif story.delayed_until:
        tree.add(styled(f"Delayed until {timestamp(story.delayed_until)} ({relative(story.delayed_until)})."))
    elif not story.fanned_out:
        tree.add(styled("No worker has taken it up yet.", "yellow"))
    elif subject.kind == "event" and not story.deliveries:
        tree.add(styled("No subscriber wanted it.", "yellow"))
    if subject.kind == "run":
        _add_steps(tree, subject, verbose)
    for delivery in story.deliveries:
        _add_delivery(tree, delivery, verbose)
    tree.children += [_tree(child, verbose) for child in story.caused]
    if story.truncated:
        tree.add(styled(f"It caused more than is shown here: {command_line('show', subject.id, *way_on)}", "yellow"))
    return tree


def _heading(subject: Subject) -> list[output.Cell]:
    if subject.kind == "event":
        return [styled(f"Event {subject.name}", "bold")]
    if subject.kind == "notification":
        return [styled(f"Notification {subject.template} to {subject.to}", "bold"), state(subject.status)]
    title = f"Run of {subject.step or subject.workflow}" if subject.kind == "run" else f"Tick of {subject.job}"
    return [styled(title, "bold"), state(subject.status)]


def _facts(subject: Subject) -> dict[str, object]:
    if subject.kind == "event":
        return {"data": subject.data, "metadata": subject.metadata, "idempotency key": subject.idempotency_key}
    if subject.kind == "notification":
        doubt = "an attempt was cut short while the provider had it" if subject.doubtful else None
        return {
            "data": subject.data,
            "tenant": subject.tenant,
            "locale": subject.locale,
            "envelope": subject.envelope,
            "provider's id": subject.provider_id,
            "in doubt": doubt,
        }
    if subject.kind == "run":
        return {
            "branch of": subject.parent_id,
            "arguments": subject.arguments,
            "result": subject.result_problem or subject.result,
            "waiting for": subject.waiting_for,
            "deadline": subject.deadline and timestamp(subject.deadline),
            "patches": ", ".join(subject.patches) or None,
            "undone because": subject.undo_reason,
        }
    return {"scheduled for": timestamp(subject.scheduled_for), "summary": subject.summary}


def _add_steps(tree: Tree, run: RunRecord, verbose: bool) -> None:
    for step in run.steps:
        result = None if step.result is None else f"-> {compact(step.result)}"
        if step.status == "sleeping" or step.has_timeout:
            result = f"until {timestamp(step.at)}"
        elif step.has_timed_out:
            result = "timed out"
        elif step.branch_counts:
            result = ", ".join(f"{number:,} {status}" for status, number in sorted(step.branch_counts.items()))
        told = joined(
            f"step {step.position}: {step.name}", state(step.standing), result if verbose else clipped(result)
        )
        node = tree.add(told)
        if step.traceback:
            node.add(_traceback(step.traceback, verbose))
        for branch in step.branches:
            _add_branch(node, branch, verbose)
        if len(step.branches) < sum(step.branch_counts.values()):
            node.add(styled(f"All its branches: {command_line('runs', '--parent', run.id)}", "dim"))


def _add_branch(tree: Tree, branch: RunRecord, verbose: bool) -> None:
    arguments, waiting = clipped(compact(branch.arguments)), branch.waiting_for and f"waiting for {branch.waiting_for}"
    about = (
        clipped(branch.error) or waiting or (None if branch.result is None else clipped(f"-> {compact(branch.result)}"))
    )
    node = tree.add(
        joined(branch.step or branch.workflow, arguments, state(branch.status), styled(branch.id, "dim"), about)
    )
    if branch.step is None:
        _add_steps(node, branch, verbose)


def _add_delivery(tree: Tree, delivery: Delivery, verbose: bool) -> None:
    history = delivery.history
    when = {
        "retrying": f"next attempt {relative(delivery.at)}",
        "scheduled": "with no timeout" if delivery.has_no_end else f"due {relative(delivery.at)}",
        "blocked": "behind an earlier delivery with its key",
    }.get(delivery.state, relative(delivery.at))
    at_once = [attempt.outcome for attempt in history] == [delivery.state] == ["done"]
    node = tree.add(
        joined(
            f"{delivery.kind} {delivery.handler}",
            state(delivery.state),
            state("paused") if delivery.paused and delivery.state == "waiting" else None,
            f"took {span(history[0].duration)}" if at_once else when,
            styled(delivery.id, "dim"),
        )
    )
    if at_once and not verbose:
        return
    latest = next((attempt for attempt in reversed(history) if attempt.traceback), None)
    for _, group in groupby(history, lambda attempt: attempt if verbose else (attempt.outcome, attempt.detail)):
        alike = list(group)
        first, last = alike[0], alike[-1]
        numbers = (
            f"attempts {first.number} to {last.number}" if first.number < last.number else f"attempt {last.number}"
        )
        told = joined(
            None if last.outcome == "discarded" else numbers,
            state(last.outcome),
            styled(f"{timestamp(last.finished_at)}, took {span(last.duration)}", "dim"),
            clipped(last.detail, 500),
        )
        if last.traceback and (verbose or (last is latest and delivery.state in _TROUBLED)):
            told += styled("\n", lines=True) + _traceback(last.traceback, verbose)
        node.add(told)


def _traceback(text: str, verbose: bool) -> Text:
    """It begins at the handler, unless all of it is wanted."""
    return styled((text if verbose else _OUR_FIRST_FRAMES.sub("", text)).rstrip(), "dim", lines=True)
