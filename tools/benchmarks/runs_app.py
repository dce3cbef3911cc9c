"""The application of `benchmarks.runs`: the comparison's, with runs that wait, that map, and that run in the caller."""

from datetime import timedelta

from sqlalchemy import func, select

from benchmarks.recorder import record
from benchmarks.systems import celerybus as compared
from benchmarks.systems.celerybus import app, bus, emit, emit_many, is_settled, own_engine, prepare
from celerybus import Context, Run
from celerybus.store import tables

__all__ = ["app", "emit", "emit_many", "is_settled", "prepare"]


@bus.workflow
def await_parcel(run: Run, number: int) -> None:
    run.wait_for("benchmark.parcel", match={"id": number}, timeout=timedelta(days=14))
    record(0, number)


def start_waiting(topic: str, number: int) -> None:
    bus.start(await_parcel, number)


def send_parcel(topic: str, number: int) -> None:
    bus.emit("benchmark.parcel", {"id": number})


def double(ctx: Context, number: int) -> int:
    return 2 * number


@bus.workflow(threads=8)
def double_all(run: Run, first: int, size: int) -> None:
    numbers = range(first, first + size)
    if run.map(double, numbers, concurrency=compared.config.options.get("concurrency")) == [
        2 * each for each in numbers
    ]:
        record(0, first)


def start_map(topic: str, numbers: range) -> None:
    bus.start(double_all, numbers.start, len(numbers))


def run_here(topic: str, number: int) -> None:
    bus.run(compared.insert_rows, number)


def waits() -> int:
    with own_engine().connect() as connection:
        return connection.execute(select(func.count()).select_from(tables.waits)).scalar_one()
