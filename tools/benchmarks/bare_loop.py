"""The inserts alone, with no queue: the ceiling for a synchronous Python handler."""

import itertools
import multiprocessing
import time

from benchmarks import rows
from benchmarks.lab import Lab
from benchmarks.measures import Measure
from benchmarks.settings import PROCESSES
from benchmarks.tally import WorkNotDone


def _insert_for(url: str, subscriber: int, seconds: float) -> int:
    engine = rows.connect(url)
    rows.insert_and_commit(engine, subscriber, -1)  # Connects, which is start-up.
    deadline = time.monotonic() + seconds
    numbers = itertools.count()
    while time.monotonic() < deadline:
        rows.insert_and_commit(engine, subscriber, next(numbers))
    return next(numbers)


def bare_loop(lab: Lab) -> Measure:
    url = lab.postgres.create_database()
    engine = rows.connect(url)
    with engine.connect() as connection, multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
        connection.execute(rows.CREATE)
        connection.commit()
        counts = pool.starmap(_insert_for, [(lab.from_afar(url), index, lab.seconds) for index in range(PROCESSES)], 1)
        stored = connection.scalar(rows.COUNT, {"start": 0, "stop": max(counts)})
    engine.dispose()
    lab.postgres.drop_database(url)
    if stored != sum(counts):
        raise WorkNotDone(f"Inserted {sum(counts)} rows, but {stored} are stored")
    return Measure(sum(counts) / lab.seconds, "runs/s", {"runs": sum(counts), "seconds": lab.seconds})
