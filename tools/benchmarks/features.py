"""Time celerybus's features: the embedded default, ways to emit, limits, keys, sends, steps and pages."""

import subprocess
import sys
import time
from dataclasses import replace

from sqlalchemy import text

from benchmarks import measures, rows, workloads
from benchmarks.bare_loop import bare_loop
from benchmarks.cases import Against, Case, Measures, main
from benchmarks.lab import Lab
from benchmarks.measures import Measure, median_of, median_of_rounds
from benchmarks.memory import peak_memory
from benchmarks.settings import PROCESSES, SUBSCRIBERS
from benchmarks.systems import SYSTEMS, System, on_celery
from benchmarks.tally import WorkNotDone

APP = "benchmarks.features_app"
BUS = on_celery("celerybus", "celerybus", APP)
STEADY_EVENTS_A_SECOND = 500
UNREACHED_LIMITS = {"concurrency": {"concurrency": 100_000}, "rate_limit": {"rate_limit": "10000000/s"}}


def plain(lab: Lab) -> Measures:
    yield "drain", median_of_rounds(lab.repeats, workloads.drain("noop", lab, BUS))


def ceiling(lab: Lab) -> Measures:
    yield "bare loop", median_of(lab.repeats, lambda: bare_loop(lab))
    yield "insert", median_of_rounds(lab.repeats, workloads.drain("insert", lab, BUS))


def embedded(lab: Lab) -> Measures:
    yield "drain", median_of_rounds(lab.repeats, workloads.drain("noop", lab, BUS, embedded=True))
    yield "insert", median_of_rounds(lab.repeats, workloads.drain("insert", lab, BUS, embedded=True))
    yield "emit", median_of_rounds(lab.repeats, workloads.emit(1, lab, BUS, embedded=True))
    yield "idle", median_of_rounds(lab.repeats, workloads.idle(lab, BUS, embedded=True))


def emits(lab: Lab) -> Measures:
    with lab.rig(BUS, ["noop"]) as rig:
        yield "emit", median_of_rounds(lab.repeats, measures.emit_rates(rig, 1))
        yield "aemit", median_of_rounds(lab.repeats, measures.emit_rates(rig, 1, "aemit"))
        yield (
            "in a transaction",
            (joined := median_of_rounds(lab.repeats, measures.emit_rates(rig, 1, "emit_in_transaction"))),
        )
        alone = rig.emit("noop", int(joined.details["events"]), 1, via="transaction_alone")
        yield "the transaction alone", Measure(len(alone.numbers) / alone.seconds, "commits/s")


def steady(lab: Lab) -> Measures:
    """An emitter and the workers run together: at a fixed rate, and then with the emitter flat out."""
    with lab.rig(BUS, ["noop"]) as rig:
        rig.warm_up("noop")
        count = round(STEADY_EVENTS_A_SECOND * lab.seconds)

        def paced() -> Measure:
            sent = rig.emit("noop", count, 1, [1 / STEADY_EVENTS_A_SECOND] * count)
            latency = measures.latency_of(sent, rig.finish(sent))
            return replace(latency, details={**latency.details, "events_a_second": count / sent.seconds})

        def flat_out() -> Measure:
            sent = rig.emit("noop", 30 * count)
            runs = rig.finish(sent)
            return Measure(len(runs) / (max(run.at for run in runs) - sent.began), "runs/s")

        yield f"{STEADY_EVENTS_A_SECOND} events/s, p50", median_of(lab.repeats, paced)
        yield "emit_many flat out", median_of(lab.repeats, flat_out)


def urgent(lab: Lab) -> Measures:
    """Behind handlers so quick that a slice holds thousands, and beside some that hold every process."""
    with lab.rig(BUS, ["urgent", "noop"]) as rig:
        rig.warm_up("urgent")
        yield "behind no-ops", median_of_rounds(lab.repeats, measures.urgent_latencies(rig, 0, "noop", 50_000))
    with lab.rig(BUS, {"urgent": SUBSCRIBERS, "hanging": 1}) as rig:
        rig.warm_up("urgent")
        rig.emit("hanging", 1000)
        rig.wait_for(lambda: rig.tally.count() >= PROCESSES)
        sent = rig.emit("urgent", 1, 1, [0])
        yield "as every process hangs", measures.latency_of(sent, rig.finish(sent))


def limits(lab: Lab) -> Measures:
    for name, flow in UNREACHED_LIMITS.items():
        yield name, median_of_rounds(lab.repeats, workloads.drain("noop", lab, BUS, flow=flow))


def keys(lab: Lab) -> Measures:
    for name, flow in {"100,000 keys": {}, "100,000 debounced keys": {"debounce": 0.01}}.items():
        with lab.rig(BUS, ["noop"], flow={"key": "number", **flow}) as rig:
            rig.warm_up("noop")
            yield name, median_of_rounds(lab.repeats, measures.heads_of_backlog(rig, "noop"))


def sends(lab: Lab) -> Measures:
    """Each event's subscriber calls `ctx.notify`, and a function channel takes the send."""
    with lab.rig(BUS, {"noop": SUBSCRIBERS, "send": 1}) as rig:
        rig.warm_up("noop")
        for count in (100, round(5000 * lab.scale)):
            yield f"{count:,} waiting", replace(measures.drain_once(rig, "send", count), unit="sends/s")


def steps(lab: Lab) -> Measures:
    for count in (3, 300):
        with lab.rig(BUS, {"noop": SUBSCRIBERS, "workflow": 1}, steps=count) as rig:
            rig.warm_up("noop")
            runs = median_of_rounds(lab.repeats, measures.drains(rig, "workflow", pilot_runs=2))
        yield f"{count} a run", Measure(runs.value * count, "steps/s", runs.details)


def pages(lab: Lab) -> Measures:
    for size, count in {"small": 10_000, "large": round(1_000_000 * lab.scale)}.items():
        with lab.rig(BUS, ["noop"], pages=True) as rig:
            with rig.engine.begin() as connection:
                rows.Base.metadata.create_all(connection)
                fill = "INSERT INTO benchmark_items SELECT n, 'item ' || n FROM generate_series(1, :count) n"
                connection.execute(text(fill), {"count": count})
            rig.warm_up("noop")
            with peak_memory(rig) as peak:
                beat = rig.spawn([sys.executable, "-m", "celery", "-A", f"{APP}:app", "beat"])
                beat.wait_until(lambda: rig.tally.count() >= 2, timeout=120, what="the job to end")
            (_, _, began), (walked, _, ended) = sorted(rig.tally.runs(range(-1, 0)))
        if walked != count:
            raise WorkNotDone(f"The job walked {walked:.0f} of {count} rows")
        yield size, Measure(count / (ended - began), "rows/s", {"rows": count})
        yield f"{size}, memory", Measure(peak.megabytes, "MB")


def _import_time(statement: str) -> Measure:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", statement], check=True)
    return Measure((time.perf_counter() - began) * 1000, "ms")


def _start_to_first_handler(lab: Lab, system: System) -> Measure:
    with lab.rig(system, ["noop"]) as rig:
        sent = rig.emit("noop", 1, 1)
        began = time.time()
        rig.start_workers()
        return Measure((min(run.at for run in rig.finish(sent)) - began) * 1000, "ms")


def start_up(lab: Lab) -> Measures:
    yield "import celerybus", median_of(3, lambda: _import_time("from celerybus import Bus"))
    yield (
        "import Celery and ORM",
        median_of(3, lambda: _import_time("from celery import Celery; import sqlalchemy.orm")),
    )
    yield "worker", median_of(lab.repeats, lambda: _start_to_first_handler(lab, BUS))
    yield (
        "plain Celery worker",
        median_of(lab.repeats, lambda: _start_to_first_handler(lab, SYSTEMS["celery"])),
    )


CASES = {
    "plain": Case(plain, {}),
    "ceiling": Case(ceiling, {"insert": Against("ceiling/bare loop")}),
    "embedded": Case(embedded, {}),
    "emits": Case(emits, {"aemit": Against("emits/emit"), "in a transaction": Against("emits/the transaction alone")}),
    "steady": Case(steady, {}),
    "urgent": Case(urgent, {}),
    "limits": Case(limits, dict.fromkeys(UNREACHED_LIMITS, Against("plain/drain", 0.8))),
    "keys": Case(keys, {"100,000 keys": Against("plain/drain")}),
    "sends": Case(sends, {}),
    "steps": Case(steps, {"300 a run": Against("steps/3 a run")}),
    "pages": Case(pages, {"large": Against("pages/small"), "large, memory": Against("pages/small, memory")}),
    "start-up": Case(
        start_up,
        {
            "import celerybus": Against("start-up/import Celery and ORM"),
            "worker": Against("start-up/plain Celery worker"),
        },
    ),
}

if __name__ == "__main__":
    main("benchmarks.features", __doc__, CASES)
