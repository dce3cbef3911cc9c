"""Lines, tables, JSON and progress bars. Every string passes through `styled`, so none is read as markup."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

import click
from pydantic_core import to_jsonable_python
from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from celerybus.cli.text import printable
from celerybus.operations.values import Problem
from celerybus.operations.words import span

Cell = str | Text | None

_UNWRAPPED = 100_000  # for a pipe, where each row must be one line
_COLOURS = {
    **dict.fromkeys(["done", "sent", "succeeded", "live"], "green"),
    **dict.fromkeys(["failed", "held", "crashed", "error", "no worker"], "bold red"),
    **dict.fromkeys(["retrying", "paused", "warning", "unknown", "compensating", "compensated", "undone"], "yellow"),
    **dict.fromkeys(["running", "sending"], "cyan"),
}


def styled(text: Cell, style: str = "", *, lines: bool = False) -> Text:
    return text if isinstance(text, Text) else Text(printable(text or "", lines=lines), style)


def state(word: str) -> Text:
    return styled(word, _COLOURS.get(word, ""))


def joined(*parts: Cell) -> Text:
    return Text("  ").join(styled(part) for part in parts if part)


def draw(what: RenderableType, *, err: bool = False) -> None:
    console = Console(stderr=err, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    with console.capture() as drawn:
        console.print(what, soft_wrap=isinstance(what, Text))
    click.echo("\n".join(line.rstrip() for line in drawn.get().split("\n")[:-1]), err=err, color=True)


def say(text: Cell = "", style: str = "") -> None:
    draw(styled(text, style))


def note(text: str) -> None:
    """Advice, which is no part of the answer."""
    draw(styled(text, "dim"), err=True)


def as_json(value: object, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(to_jsonable_python(value), indent=indent))


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """A heading that ends in ">" aligns right. Columns with nothing in them are left out; ids are never broken."""
    cells = [[styled(cell) for cell in row] for row in rows]
    kept = [place for place in range(len(headings)) if any(row[place] for row in cells)]
    drawn = Table(box=None, pad_edge=False, header_style="bold")
    for place in kept:
        heading = headings[place]
        drawn.add_column(
            heading.rstrip(">"),
            justify="right" if heading.endswith(">") else "left",
            overflow="fold",
            no_wrap=heading == "ID" or max(len(row[place]) for row in cells) <= 12,
        )
    for row in cells:
        drawn.add_row(*(row[place] for place in kept))
    draw(drawn)


def problems(found: Iterable[Problem]) -> None:
    for problem in found:
        say(Text.assemble(state(problem.severity), ": ", styled(problem.message), styled(f" [{problem.code}]", "dim")))


def relative(moment: datetime | None) -> str:
    if moment is None:
        return ""
    ago = (datetime.now(UTC) - moment).total_seconds()
    return "now" if abs(ago) < 1 else f"{span(ago)} ago" if ago > 0 else f"in {span(-ago)}"


def timestamp(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


@contextmanager
def progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task(doing, total=total)
        yield lambda more: bars.advance(bar, more)
