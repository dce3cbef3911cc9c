"""What every listing does: fetch a page or all of them, and print a table or JSON."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from celerybus.cli import output
from celerybus.cli.parameters import json_option, since_option, together
from celerybus.operations.inputs import LONGEST_PAGE
from celerybus.operations.values import Page

T = TypeVar("T")

listing_options = together(
    since_option,
    click.option("-n", "--limit", type=click.IntRange(1), default=30, show_default=True, metavar="N", help="How many."),
    click.option("--before", metavar="CURSOR", help="Go on from where an earlier listing stopped."),
    click.option("--all", "everything", is_flag=True, help="List them all, however long it takes."),
    json_option,
)


def show_listing(
    fetch: Callable[..., Page[T]],
    tabulate: Callable[[Sequence[T]], None],
    *,
    limit: int,
    before: str | None,
    everything: bool,
    json: bool,
    **filters: Any,
) -> None:
    items: list[T] = []
    while True:
        size = LONGEST_PAGE if everything else min(limit - len(items), LONGEST_PAGE)
        page = fetch(before=before, limit=size, **filters)
        items += page.items
        before = page.next
        if before is None or (not everything and (len(items) >= limit or len(page.items) < size)):
            break
    if json:
        output.as_json(items)
    elif items:
        tabulate(items)
    else:
        output.say("None." if before is None else "None among the newest.")
    if page.note:
        output.note(page.note)
    if before is not None:
        output.note(f"For older ones, add --before {before}, or --all.")
