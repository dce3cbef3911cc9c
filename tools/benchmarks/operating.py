"""Times each command and dashboard page with few and with many events stored: `python -m benchmarks.operating`.

Both run in this process, so the figures leave out Python's start, and include the drawing of tables and pages.
"""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import click
import httpx
from click.testing import CliRunner

from benchmarks import history
from celerybus import Bus, cli
from celerybus.dashboard import dashboard
from harness import Postgres

FEW = 1000


def _median_milliseconds(work: Callable[[], None], repeats: int) -> float:
    took = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        took.append((time.perf_counter() - began) * 1000)
    return statistics.median(took[1:])  # the first compiles the statements


def run_command(bus: Bus, line: str) -> None:
    result = CliRunner().invoke(cli.main, line.split(), obj=SimpleNamespace(app=bus.app), catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(f"`{line}` exited with {result.exit_code}: {result.output}")


def measure(database_url: str, size: int, repeats: int) -> dict[str, float]:
    with closing((bus := history.shop(database_url)).runtime), asyncio.Runner() as loop:
        history.seed(bus, size)
        transport = httpx.ASGITransport(dashboard(bus, authorize=lambda request: True))
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", follow_redirects=True)

        def get(path: str) -> None:
            loop.run(client.get(path)).raise_for_status()

        work = {line: partial(run_command, bus, line) for line in history.COMMANDS}
        work |= {f"GET {path}": partial(get, path) for path in history.PAGES}
        return {name: _median_milliseconds(each, repeats) for name, each in work.items()}


@click.command()
@click.option("--events", type=click.IntRange(FEW + 1), default=1_000_000, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Also write the figures as JSON.")
def main(events: int, repeats: int, output: Path | None) -> None:
    """Print the median milliseconds of each, as a Markdown table."""
    columns = {}
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        for size in (FEW, events):
            columns[f"PostgreSQL, {size:,}"] = measure(postgres.create_database(), size, repeats)
        for size in (FEW, events):
            columns[f"SQLite, {size:,}"] = measure(f"sqlite:///{folder}/{size}.db", size, repeats)
    click.echo(f"| Command or page | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name in next(iter(columns.values())):
        click.echo(f"| `{name}` | {' | '.join(f'{column[name]:.1f}' for column in columns.values())} |")
    if output:
        output.write_text(json.dumps(columns, indent=2) + "\n")


if __name__ == "__main__":
    main()
