"""Times a real beat with many schedules, on PostgreSQL and Redis: `python -m benchmarks.schedules`. No worker runs."""

import os
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import click
import psutil
from sqlalchemy import Engine, create_engine, delete, func, select, text, update

from benchmarks.schedules_app import make_bus
from celerybus import Bus
from celerybus.store import tables
from celerybus.store.urls import database_url
from harness import Postgres, Process, Redis, celery_beat

FEW = 10
EDITS = 10
_TIME_TO_STORE = 5  # seconds

s = tables.schedules.c

_COPIED = ", ".join(column.name for column in tables.schedules.c if column.name not in ("seq", "name"))
_COPY = text(
    f"INSERT INTO bus_schedules (name, {_COPIED}) SELECT name || ':' || copy, {_COPIED} FROM bus_schedules, "
    "generate_series(CAST(:first AS int), CAST(:last AS int)) AS copy WHERE name LIKE :names "
    "ORDER BY copy, seq LIMIT :most"  # so that neighbours do not share a timetable, which would be quicker
)
_WORK = text(
    "SELECT coalesce(sum(calls), 0), coalesce(sum(shared_blks_hit + shared_blks_read), 0) "
    "FROM pg_stat_statements WHERE query LIKE '%bus_schedules%'"
)


class Idling(NamedTuple):
    queries_a_second: float
    pages_a_query: float
    percent_of_a_core: float


class Bench:
    def __init__(self, bus: Bus, engine: Engine, beat: Process) -> None:
        self._bus, self._engine, self._beat = bus, engine, beat
        self._idle = 1
        bus.schedule("idle", "digest.due", {"seller_id": "s"}, every="30000d")

    def add_idle(self, up_to: int) -> None:
        with self._engine.begin() as connection:
            connection.execute(_COPY, {"names": "idle", "first": self._idle, "last": up_to - 1, "most": None})
        self._idle = up_to
        time.sleep(1)

    def watch_idle(self, seconds: float) -> Idling:
        beat = psutil.Process(self._beat.pid)
        with self._engine.begin() as connection:
            connection.execute(text("SELECT pg_stat_statements_reset()"))
            before = sum(beat.cpu_times()[:2])
            time.sleep(seconds)
            used = sum(beat.cpu_times()[:2]) - before
            calls, pages = map(float, connection.execute(_WORK).one())
        return Idling(calls / seconds, pages / calls, 100 * used / seconds)

    def edit(self, number: int) -> float:
        """From the call that makes a far-off schedule due at once, until its event has committed."""
        name = f"edited.n{number}"
        self._bus.schedule(name, name, every="30000d")
        time.sleep(random.Random(number).uniform(0.3, 0.6))
        began = time.time()
        self._bus.schedule(name, name, every="10ms")
        self._wait_for(name, 1, every=0.005)
        took = time.time() - began
        self._bus.unschedule(name)
        return took

    def bursts(self, schedules: int, rounds: int) -> Iterator[float]:
        """Cron lines tick at most once a minute, so for each round after the first the schedules are wound back."""
        tick = (datetime.now(UTC) + timedelta(seconds=60 + _TIME_TO_STORE)).replace(second=0, microsecond=0)
        self._add_due_at(tick, schedules)
        yield self._burst(tick, schedules)
        for _ in range(rounds - 1):
            due_at = datetime.now(UTC) + timedelta(seconds=2)
            owing = {"ticks_after": tick - timedelta(seconds=1), "next_tick": tick, "due_at": due_at}
            with self._engine.begin() as connection:
                connection.execute(delete(tables.events).where(tables.events.c.name == "digest.due"))
                connection.execute(update(tables.schedules).where(s.name.startswith("digest:")).values(owing))
            yield self._burst(due_at, schedules)

    def _add_due_at(self, tick: datetime, schedules: int) -> None:
        """Their cron lines are in every time zone."""
        zones = sorted(available_timezones())
        with self._engine.begin() as connection:
            for number, zone in enumerate(zones[:schedules]):
                local, name = tick.astimezone(ZoneInfo(zone)), f"digest:{number}"
                cron = f"{local.minute} {local.hour} * * *"
                self._bus.schedule(
                    name, "digest.due", {"seller_id": name}, cron=cron, timezone=zone, session=connection
                )
            missing = max(schedules - len(zones), 0)
            copies = {"names": "digest:%", "first": 1, "last": schedules // len(zones), "most": missing}
            connection.execute(_COPY, copies)

    def _burst(self, due_at: datetime, schedules: int) -> float:
        """From when they are due, until the last event has committed."""
        time.sleep(due_at.timestamp() - time.time())  # which raises if storing them took too long
        self._wait_for("digest.due", schedules, every=0.05)
        took = time.time() - due_at.timestamp()
        with self._engine.connect() as connection:
            counts = select(func.count(), func.count(tables.events.c.metadata.distinct()))
            if tuple(connection.execute(counts.where(tables.events.c.name == "digest.due")).one()) != (schedules,) * 2:
                raise RuntimeError("A tick was lost or doubled.")
        return took

    def _wait_for(self, name: str, events: int, every: float) -> None:
        emitted, deadline = select(func.count()).where(tables.events.c.name == name), time.monotonic() + 60
        with self._engine.connect() as connection:
            while connection.execute(emitted).scalar_one() < events:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The beat has not emitted {name}:\n{self._beat.log}")
                time.sleep(every)


@contextmanager
def _bench() -> Iterator[Bench]:
    with (
        Postgres(shared_preload_libraries="pg_stat_statements") as postgres,
        Redis() as redis,
        tempfile.TemporaryDirectory() as folder,
    ):
        url = postgres.create_database()
        engine, bus = create_engine(database_url(url)), make_bus(url, redis.url)
        with engine.begin() as connection:
            connection.execute(text("CREATE EXTENSION pg_stat_statements"))
        bus.migrate()
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        env = {"BENCHMARK_DATABASE": url, "BENCHMARK_BROKER": redis.url, "CELERY_BROKER_URL": None, "PYTHONPATH": path}
        with closing(bus.runtime), celery_beat("benchmarks.schedules_app", folder, env) as beat:
            with engine.connect() as connection:
                beat.wait_until(lambda: connection.scalar(select(func.count()).select_from(tables.processes)))
            yield Bench(bus, engine, beat)
        engine.dispose()


@click.command()
@click.option("--idle", type=click.IntRange(FEW + 1), default=100_000, show_default=True, help="Schedules not due.")
@click.option("--due", type=click.IntRange(1), default=10_000, show_default=True, help="Schedules due together.")
@click.option("--seconds", type=click.FloatRange(1), default=2, show_default=True, help="To watch an idle beat.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def main(idle: int, due: int, seconds: float, rounds: int) -> None:
    """Print every round, as a Markdown table. It waits about a minute at most for the cron lines to tick."""
    with _bench() as bench:
        click.echo("| Case | Each round | Target |\n| --- | --- | --- |")
        for schedules, target in ((FEW, ""), (idle, f"no more than with {FEW}")):
            bench.add_idle(schedules)
            queries, pages, core = zip(*(bench.watch_idle(seconds) for _ in range(rounds)), strict=True)
            _row(f"An idle beat with {schedules:,} schedules: queries a second", queries, target)
            _row("The same: pages that a query reads", pages, target and "only those of a deeper index")
            _row("The same: % of a core", core, target)
        _row("Seconds from an edit to its first event, among those", map(bench.edit, range(EDITS)), "at most 1")
        _row(f"Seconds until {due:,} more, due together, are all emitted", bench.bursts(due, rounds), "at most 5")


def _row(case: str, rounds: Iterable[float], target: str) -> None:
    click.echo(f"| {case} | {' / '.join(f'{each:.2f}' for each in rounds)} | {target} |")


if __name__ == "__main__":
    main()
