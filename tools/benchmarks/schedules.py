"""Times a real beat with many schedules, on PostgreSQL and Redis: `python -m benchmarks.schedules`. No worker runs."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

import click
import psutil
from sqlalchemy import Engine, create_engine, func, select, text

from benchmarks.schedules_app import make_bus
from celerybus import Bus
from celerybus.store import tables
from celerybus.store.urls import database_url
from harness import Postgres, Process, Redis, celery_beat

FEW = 10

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


class Bench:
    def __init__(self, bus: Bus, engine: Engine, beat: Process) -> None:
        self._bus, self._engine, self._beat = bus, engine, beat
        self._idle = 1
        bus.schedule("idle", "digest.due", {"seller_id": "s"}, every="30000d")

    def idle(self, schedules: int, seconds: float) -> str:
        with self._engine.begin() as connection:
            connection.execute(_COPY, {"names": "idle", "first": self._idle, "last": schedules - 1, "most": None})
        self._idle = schedules
        time.sleep(1)
        beat = psutil.Process(self._beat.pid)
        with self._engine.begin() as connection:
            connection.execute(text("SELECT pg_stat_statements_reset()"))
            before = sum(beat.cpu_times()[:2])
            time.sleep(seconds)
            used = sum(beat.cpu_times()[:2]) - before
            calls, pages = map(float, connection.execute(_WORK).one())
        return f"{calls / seconds:.1f} queries/s, {pages / calls:.1f} pages each, {used / seconds:.1%} of a core"

    def edit(self, repeats: int) -> str:
        """From the call that makes a far-off schedule due at once, until its event has committed."""
        took, pauses = [], random.Random(1)
        for number in range(repeats):
            name = f"edited.n{number}"
            self._bus.schedule(name, name, every="30000d")
            time.sleep(pauses.uniform(0.3, 0.6))
            began = time.time()
            self._bus.schedule(name, name, every="10ms")
            self._wait_for(name, 1, every=0.005)
            took.append(time.time() - began)
            self._bus.unschedule(name)
        return f"median {statistics.median(took):.2f} s, worst {max(took):.2f} s of {repeats}"

    def burst(self, schedules: int) -> str:
        """From their common tick, until the last event has committed. Their cron lines are in every time zone."""
        zones = sorted(available_timezones())
        tick = (datetime.now(UTC) + timedelta(seconds=75)).replace(second=0, microsecond=0)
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
        time.sleep(tick.timestamp() - time.time())  # which raises if storing them took too long
        self._wait_for("digest.due", schedules, every=0.05)
        took = time.time() - tick.timestamp()
        with self._engine.connect() as connection:
            counts = select(func.count(), func.count(tables.events.c.metadata.distinct()))
            if tuple(connection.execute(counts.where(tables.events.c.name == "digest.due")).one()) != (schedules,) * 2:
                raise RuntimeError("A tick was lost or doubled.")
        return f"{took:.2f} s"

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
@click.option("--seconds", type=click.FloatRange(1), default=5, show_default=True, help="To watch an idle beat.")
def main(idle: int, due: int, seconds: float) -> None:
    """Print the figures as a Markdown table. It waits up to 75 s for a whole minute, at which cron lines tick."""
    with _bench() as bench:
        click.echo("| Case | Result |\n| --- | --- |")
        for schedules in (FEW, idle):
            click.echo(f"| An idle beat, with {schedules:,} schedules | {bench.idle(schedules, seconds)} |")
        click.echo(f"| From an edit to its first event, among those | {bench.edit(10)} |")
        click.echo(f"| {due:,} more, due together, until all are emitted | {bench.burst(due)} |")


if __name__ == "__main__":
    main()
