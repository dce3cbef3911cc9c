"""Time workflows at scale: a million runs that wait, a large map, and a run in the caller's process beside DBOS's."""

import random
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from sqlalchemy import text

from benchmarks import measures
from benchmarks.cases import Against, Case, Measures, main
from benchmarks.lab import Lab
from benchmarks.measures import PROBE_PAUSE_SECONDS, PROBES, Measure, median, median_of, median_of_rounds
from benchmarks.rig import Rig
from benchmarks.settings import SUBSCRIBERS
from benchmarks.systems import SYSTEMS, on_celery
from benchmarks.tally import WorkNotDone

BUS = on_celery("celerybus", "celerybus", "benchmarks.runs_app")
INLINE = {
    "celerybus": BUS,
    "DBOS": replace(SYSTEMS["dbos"], producer=on_celery("", "dbos", "benchmarks.runs_dbos").producer),
}
INLINE["DBOS (transactions)"] = replace(INLINE["DBOS"], options=SYSTEMS["dbos-transactions"].options)

# Copies of one run that really waits, each for another parcel. Starting them all would take an hour.
_FIRST_COPY = 10**9
_EACH = f"generate_series({_FIRST_COPY}, {_FIRST_COPY} + :copies - 1) n"
_COPY_THE_RUN = [
    f"""INSERT INTO bus_runs (seq, id, created_at, priority, cause, handler_id, status, arguments, once, defaults,
        last_event, snapshot) SELECT n, 'run_' || n, created_at, priority, cause, handler_id, status, arguments, once,
        defaults, last_event, snapshot FROM bus_runs, {_EACH} WHERE seq = :seq""",
    f"""INSERT INTO bus_deliveries (handler_id, subject, priority, state, due_at, error)
        SELECT handler_id, n, priority, state, due_at + (n - {_FIRST_COPY}) * interval '1 ms', error
        FROM bus_deliveries, {_EACH} WHERE subject = :seq AND state = 'scheduled'""",
    f"""INSERT INTO bus_steps (run_seq, position, name, fingerprint, status, result, at, began_at)
        SELECT n, position, name, fingerprint, status, result, at, began_at FROM bus_steps, {_EACH}
        WHERE run_seq = :seq""",
    f"""INSERT INTO bus_waits (shape, match, run_seq, position)
        SELECT shape, md5(n::text), n, position FROM bus_waits, {_EACH} WHERE run_seq = :seq""",
]


def _start_waiting(rig: Rig, count: int) -> range:
    before = rig.ask("waits")
    sent = rig.emit("parcel", count, 1, via="start_waiting")
    rig.wait_for(lambda: rig.ask("waits") == before + count and rig.ask("is_settled"))
    return sent.numbers


def _seed_waiting_runs(rig: Rig, copies: int) -> None:
    _start_waiting(rig, 1)
    with rig.frozen(), rig.engine.begin() as connection:
        given = {"copies": copies, "seq": connection.scalar(text("SELECT max(run_seq) FROM bus_waits"))}
        if (added := {connection.execute(text(each), given).rowcount for each in _COPY_THE_RUN}) != {copies}:
            raise WorkNotDone(f"Seeded {added} rows for {copies} runs")
    rig.vacuum()
    with rig.engine.connect() as connection:
        connection.execute(text("CHECKPOINT"))


def _wake_latency(rig: Rig) -> Measure:
    """From the emit call until the run goes on, with the event recorded."""
    count = max(5, round(PROBES * rig.lab.scale))
    rig.emitted = _start_waiting(rig, count).start  # the parcels have the runs' numbers
    jitter = random.Random(count)
    pauses = [PROBE_PAUSE_SECONDS * jitter.uniform(0.5, 1.5) for _ in range(count)]
    sent = rig.emit("parcel", count, 1, pauses, via="send_parcel")
    return measures.latency_of(sent, rig.finish(sent))


def waiting(lab: Lab) -> Measures:
    with lab.rig(BUS, {"noop": SUBSCRIBERS, "parcel": 1}) as rig:
        rig.warm_up("noop")
        yield "a subscriber, idle", median_of_rounds(lab.repeats, measures.idle_latencies(rig))
        yield "wake, idle", median_of(lab.repeats, partial(_wake_latency, rig))
        yield "drain, idle", median_of_rounds(lab.repeats, measures.drains(rig, "noop", vacuum=True))
        _seed_waiting_runs(rig, round(1_000_000 * lab.scale))
        yield "wake", median_of(lab.repeats, partial(_wake_latency, rig))
        yield "drain", median_of_rounds(lab.repeats, measures.drains(rig, "noop", vacuum=True))


def _map_rate(rig: Rig, size: int) -> Measure:
    sent = rig.emit("map", size, size, via="start_map")
    deadline = time.monotonic() + 60 + size / 20
    while not (runs := rig.tally.runs(sent.numbers)):
        if time.monotonic() > deadline:
            raise WorkNotDone(f"A map of {size} did not return the right results")
        time.sleep(0.05)
    seconds = runs[0].at - sent.began
    return Measure(size / seconds, "branches/s", {"seconds": seconds})


def maps(lab: Lab, concurrency: int | None) -> Measures:
    with lab.rig(BUS, {"noop": 1, "map": 1}, concurrency=concurrency) as rig:
        rig.warm_up("noop")
        _map_rate(rig, 100)
        for name, size in (("1,000", 1000), ("10,000", 10_000)):
            yield name, median_of(lab.repeats, partial(_map_rate, rig, max(2, round(size * lab.scale))))


def _inline_rate(rig: Rig) -> Measure:
    sent = rig.emit("steps", max(5, round(100 * rig.lab.scale)), 1, via="run_here")
    rig.finish(sent)
    return Measure(len(sent.numbers) / sent.seconds, "runs/s", {"ms_a_run": 1000 * sent.seconds / len(sent.numbers)})


def inline(lab: Lab) -> Measures:
    """One caller, no worker, and three steps that each insert a row. The systems take turns."""
    with ExitStack() as stack:
        rigs = {name: stack.enter_context(lab.rig(system, {"steps": 1})) for name, system in INLINE.items()}
        rounds = [{name: _inline_rate(rig) for name, rig in rigs.items()} for _ in range(1 + lab.repeats)]
    for name in INLINE:
        yield name, median([each[name] for each in rounds[1:]])


CASES = {
    "waiting": Case(
        waiting,
        {
            "wake, idle": Against("waiting/a subscriber, idle"),
            "wake": Against("waiting/wake, idle", 2),
            "drain": Against("waiting/drain, idle", 0.9),
        },
    ),
    "map": Case(partial(maps, concurrency=None), {"10,000": Against("map/1,000", 0.8)}),
    "map-of-16": Case(partial(maps, concurrency=16), {"10,000": Against("map-of-16/1,000", 0.8)}),
    "inline": Case(inline, {"celerybus": Against("inline/DBOS", 2)}),
}

if __name__ == "__main__":
    main("benchmarks.runs", __doc__, CASES)
