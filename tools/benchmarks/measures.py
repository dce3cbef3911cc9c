"""The ways of measuring. Each is written once, and used for every system."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import psutil

from benchmarks.rig import Rig, Sent
from benchmarks.tally import Run, WorkNotDone
from harness import Process

T = TypeVar("T")

MOST_STOLEN, MOST_TRIES = 2.0, 3  # percent of the processors' time
PROBE_PAUSE_SECONDS = 0.04
# More than any system gets through in a second: two processes, 5 ms a handler, three at once at best.
SLOW_EVENTS_A_SECOND = 500


@dataclass(frozen=True)
class Measure:
    value: float
    unit: str
    details: dict[str, float] = field(default_factory=dict)
    samples: list[float] = field(default_factory=list)

    def noting_stolen(self, percent: float) -> "Measure":
        return replace(self, details={**self.details, "percent_stolen": percent})


def median_of(repeats: int, measure: Callable[[], Measure]) -> Measure:
    return median([measure() for _ in range(repeats)])


def median(samples: list[Measure]) -> Measure:
    values = [sample.value for sample in samples]
    middle = samples[values.index(statistics.median_low(values))]
    return Measure(statistics.median(values), middle.unit, middle.details, values)


def undisturbed(measure: Callable[[], T]) -> tuple[T, float]:
    """Measure again if a virtual machine's host took time. Returns the least disturbed try, and the percent taken."""
    tries: list[tuple[T, float]] = []
    while len(tries) < MOST_TRIES and all(stolen > MOST_STOLEN for _, stolen in tries):
        psutil.cpu_times_percent()
        result = measure()
        tries.append((result, getattr(psutil.cpu_times_percent(), "steal", 0.0)))
    return min(tries, key=lambda each: each[1])


def cpu_seconds(*processes: Process) -> float:
    """User and system time, with that of the children that have ended."""
    return sum(sum(member.cpu_times()[:4]) for process in processes for member in process.family())


def _sized(rig: Rig, unit: int, measure: Callable[[int], Measure]) -> Measure:
    """Grow the work until it lasts for about the lab's time. The shorter tries warm caches and compilers."""
    events, wanted = unit, rig.lab.seconds
    while (seconds := (latest := measure(events)).details["seconds"]) < 0.75 * wanted:
        aim = wanted if seconds > wanted / 8 else wanted / 5
        events = math.ceil(events * min(10, aim / seconds) / unit) * unit
    samples = itertools.chain([latest], map(measure, itertools.repeat(events)))
    return median_of(rig.lab.repeats, lambda: next(samples))


def drain_once(rig: Rig, topic: str, events: int) -> Measure:
    """Handler runs a second, from the thaw to the last run."""
    with rig.frozen():
        sent = rig.emit(topic, events)
        database_cpu, worker_cpu = cpu_seconds(rig.lab.postgres.process), cpu_seconds(*rig.workers)
        began = time.time()
    runs = rig.finish(sent)
    rig.wait_until_recorded()
    seconds = max(run.at for run in runs) - began
    details = {
        "runs": len(runs),
        "seconds": seconds,
        "postgres_cpu_us_a_run": (cpu_seconds(rig.lab.postgres.process) - database_cpu) / len(runs) * 1e6,
        "worker_cpu_us_a_run": (cpu_seconds(*rig.workers) - worker_cpu) / len(runs) * 1e6,
    }
    return Measure(len(runs) / seconds, "runs/s", details)


def drain(rig: Rig, topic: str, pilot_runs: int = 150) -> Measure:
    first = max(1, pilot_runs // rig.settings.topics[topic])
    return _sized(rig, first, lambda events: drain_once(rig, topic, events))


def emit_rate(rig: Rig, per_call: int, via: str = "") -> Measure:
    """Events a second from one producer, with no workers."""

    def measure(events: int) -> Measure:
        sent = rig.emit("noop", events, per_call, via=via)
        if (stored := rig.ask("stored")) != rig.emitted:
            raise WorkNotDone(f"Emitted {rig.emitted} events, but {stored} are stored")
        return Measure(events / sent.seconds, "events/s", {"events": events, "seconds": sent.seconds})

    rig.emit("noop", 100, per_call, via=via)  # Connects, which is start-up.
    return _sized(rig, 100, measure)


def latency_of(sent: Sent, runs: list[Run]) -> Measure:
    """From the emit call to the handler's start, over the runs of all subscribers."""
    delays = sorted((run.at - sent.sent_at[int(run.number) - sent.numbers.start]) * 1000 for run in runs)
    details = {"runs": len(delays), "p90": delays[len(delays) * 9 // 10], "max": delays[-1]}
    return Measure(statistics.median(delays), "ms", details)


def _probe(rig: Rig, topic: str) -> Sent:
    count = max(5, round(rig.lab.seconds / PROBE_PAUSE_SECONDS))
    jitter = random.Random(count)  # Uneven gaps keep the probes out of step with any polling.
    pauses = [PROBE_PAUSE_SECONDS * jitter.uniform(0.5, 1.5) for _ in range(count)]
    return rig.emit(topic, count, per_call=1, pauses=pauses)


def idle_latency(rig: Rig) -> Measure:
    def measure() -> Measure:
        sent = _probe(rig, "noop")
        return latency_of(sent, rig.finish(sent))

    return median_of(rig.lab.repeats, measure)


def urgent_latency(rig: Rig, backlog: int = 0, topic: str = "slow") -> Measure:
    """Latency behind at least `backlog` events, by default with 5 ms handlers, which are left unfinished."""
    backlog = max(backlog, round(SLOW_EVENTS_A_SECOND * (rig.lab.seconds + 0.5) * rig.lab.repeats))
    with rig.frozen():
        slow = rig.emit(topic, backlog)
    rig.wait_for(lambda: rig.tally.count() > 0)

    def measure() -> Measure:
        sent = _probe(rig, "urgent")
        runs = rig.finish(sent)
        last_probe = max(run.at for run in runs)
        try:
            rig.wait_for(lambda: any(run.at > last_probe for run in rig.tally.runs(slow.numbers)))
        except WorkNotDone as error:
            raise WorkNotDone("The backlog did not outlast the urgent events") from error
        return latency_of(sent, runs)

    return median_of(rig.lab.repeats, measure)
