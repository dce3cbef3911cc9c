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
_NARROWEST = 20  # that a column of errors or data can be read in
_COLOURS = {
    **dict.fromkeys(["done", "sent", "succeeded", "live"], "green"),
    **dict.fromkeys(["failed", "failing", "held", "crashed", "error", "no worker"], "bold red"),
    **dict.fromkeys(["retrying", "paused", "warning", "unknown", "compensating", "compensated", "undone"], "yellow"),
    **dict.fromkeys(["running", "sending"], "cyan"),
}


def styled(text: Cell, style: str = "", *, lines: bool = False) -> Text:
    return text if isinstance(text, Text) else Text(printable(text or "", lines=lines), style)


def state(word: str) -> Text:
    return styled(word, _COLOURS.get(word, ""))


def joined(*parts: Cell) -> Text:
    return Text("  ").join(styled(part) for part in parts if part)


def _console(*, err: bool = False) -> Console:
    console = Console(stderr=err, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


def draw(what: RenderableType, *, err: bool = False) -> None:
    console = _console(err=err)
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
    """A heading that ends in ">" aligns right. Empty columns are left out, and only the last one wraps."""
    by_column = zip(*([styled(cell) for cell in row] for row in rows), strict=True)
    columns = {heading: cells for heading, cells in zip(headings, by_column, strict=True) if any(cells)}
    *fixed, last = [max(len(heading), *(cell.cell_len for cell in cells)) for heading, cells in columns.items()]
    if sum(fixed) + 2 * len(fixed) + min(last, _NARROWEST) > _console().width:
        _stack(columns)
        return
    drawn = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(columns):
        right = heading.endswith(">")
        drawn.add_column(
            heading.rstrip(">"), justify="right" if right else "left", overflow="fold", no_wrap=index < len(fixed)
        )
    for row in zip(*columns.values(), strict=True):
        drawn.add_row(*row)
    draw(drawn)


def _stack(columns: dict[str, tuple[Text, ...]]) -> None:
    """For a terminal too narrow for the table: each row as a paragraph, so that nothing is cut off."""
    labels = [styled(f"{heading.rstrip('>').lower()}: ", "dim") for heading in columns][1:]
    for first, *rest in zip(*columns.values(), strict=True):
        first.stylize("bold")
        facts = [label + cell for label, cell in zip(labels, rest, strict=True) if cell]
        lines = [first]
        for fact in facts:
            if len(lines) == 1 or lines[-1].cell_len + 2 + fact.cell_len > _console().width:
                lines.append(Text())
            lines[-1] += Text("  ") + fact
        draw(Text("\n").join(lines))


def problems(found: Iterable[Problem]) -> None:
    for problem in found:
        say(Text.assemble(state(problem.severity), ": ", styled(problem.message), styled(f" [{problem.code}]", "dim")))


def relative(moment: datetime | None) -> str:
    if moment is None:
        return ""
    ago = (datetime.now(UTC) - moment).total_seconds()
    return "now" if abs(ago) < 1 else f"{span(ago)} ago" if ago > 0 else f"in {span(-ago)}"


def coming(moment: datetime | None) -> str:
    """For what should still lie ahead, and is overdue if it does not."""
    when = relative(moment) or "never"
    return f"due {when}" if when.endswith("ago") else when


def timestamp(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


@contextmanager
def progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task(doing, total=total)
        yield lambda more: bars.advance(bar, more)
