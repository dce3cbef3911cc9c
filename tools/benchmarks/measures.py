"""The ways of measuring. Each is written once, and used for every system."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import psutil

from benchmarks.rig import Rig, Sent
from benchmarks.tally import Run, WorkNotDone, check_each_ran_once
from harness import Process

PROBE_PAUSE_SECONDS = 0.04
PROBES = 125
SETTLING_SECONDS = 0.2
# More than any system gets through in a second: two processes, 5 ms a handler, three at once at best.
SLOW_EVENTS_A_SECOND = 500


@dataclass(frozen=True)
class Measure:
    value: float
    unit: str
    details: dict[str, float] = field(default_factory=dict)
    rounds: list["Measure"] = field(default_factory=list)
    """Of a median, all that it was taken from."""


Rounds = Generator[Measure, None, None]
"""Measures once more each time that it is asked."""


def median_of(repeats: int, measure: Callable[[], Measure]) -> Measure:
    return median([measure() for _ in range(repeats)])


def median_of_rounds(repeats: int, rounds: Rounds) -> Measure:
    with closing(rounds):
        return median_of(repeats, rounds.__next__)


def median(rounds: list[Measure]) -> Measure:
    details = {name: statistics.median(each.details[name] for each in rounds) for name in rounds[0].details}
    return Measure(statistics.median(each.value for each in rounds), rounds[0].unit, details, list(rounds))


def in_turns(rig: Rig, rounds: Iterator[Measure]) -> Rounds:
    """Keep the workers frozen between rounds, so that they take nothing from the system whose turn it is."""
    while True:
        psutil.cpu_times_percent()
        measure = next(rounds)
        measure.details["percent_stolen"] = getattr(psutil.cpu_times_percent(), "steal", 0.0)
        with rig.frozen():
            yield measure
        time.sleep(SETTLING_SECONDS)  # Every timer of theirs is overdue.


def cpu_seconds(*processes: Process) -> float:
    """User and system time, with that of the children that have ended."""
    return sum(sum(member.cpu_times()[:4]) for process in processes for member in process.family())


def _sized(rig: Rig, unit: int, measure: Callable[[int], Measure]) -> Rounds:
    """Grow the work until it lasts for about the lab's time. The shorter tries warm caches and compilers.

    From the first that is long enough every one counts, and sizes the next.
    """
    events, wanted, is_grown = unit, rig.lab.seconds, False
    while True:
        seconds = (latest := measure(events)).details["seconds"]
        if is_grown := is_grown or seconds >= 0.7 * wanted:
            yield latest
        aim = wanted if is_grown or seconds > wanted / 10 else wanted / 5
        events = math.ceil(events * min(20, aim / seconds) / unit) * unit


def drain_once(rig: Rig, topic: str, events: int, *, vacuum: bool = False) -> Measure:
    """Handler runs a second, from the thaw to the last run."""
    with rig.frozen():
        sent = rig.emit(topic, events)
        if vacuum:
            rig.vacuum()
        database_cpu, worker_cpu = cpu_seconds(rig.lab.postgres.process), cpu_seconds(*rig.workers)
        began = time.time()
    runs = rig.finish(sent)
    rig.wait_until_recorded()
    seconds = max(run.at for run in runs) - began
    details = {
        "runs": len(runs),
        "seconds": seconds,
        "connections": rig.connections(),
        "postgres_cpu_us_a_run": (cpu_seconds(rig.lab.postgres.process) - database_cpu) / len(runs) * 1e6,
        "worker_cpu_us_a_run": (cpu_seconds(*rig.workers) - worker_cpu) / len(runs) * 1e6,
    }
    return Measure(len(runs) / seconds, "runs/s", details)


def drains(rig: Rig, topic: str, pilot_runs: int = 60, *, vacuum: bool = False) -> Rounds:
    first = max(1, pilot_runs // rig.settings.topics[topic])
    return _sized(rig, first, lambda events: drain_once(rig, topic, events, vacuum=vacuum))


def heads_of_backlog(rig: Rig, topic: str, *, in_order: bool = False) -> Rounds:
    """The rate while 100,000 events wait, for a bounded time: one key's deliveries cannot overlap."""
    backlog, subscribers = round(100_000 * rig.lab.scale), rig.settings.topics[topic]
    first, runs = rig.emitted, list[Run]()

    def is_over() -> bool:
        count = rig.tally.count()
        return count >= len(numbers) * subscribers or (time.time() > began + 2 * rig.lab.seconds and count > len(runs))

    while True:
        with rig.frozen():
            rig.emit(topic, backlog + len(runs) // subscribers - (rig.emitted - first), per_call=1000)
            numbers, began = range(first, rig.emitted), time.time()
        rig.wait_for(is_over)
        with rig.frozen():
            runs = sorted(rig.tally.runs(numbers), key=lambda run: run.at)
        check_each_ran_once(runs, len(runs))
        if in_order and runs != sorted(runs):
            raise WorkNotDone("One key's deliveries ran out of order")
        timed, seconds = sum(run.at > began for run in runs), runs[-1].at - began
        yield Measure(timed / seconds, "runs/s", {"runs": timed, "seconds": seconds})


def emit_rates(rig: Rig, per_call: int, via: str = "") -> Rounds:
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
    details = {"runs": len(delays), "p99": delays[math.ceil(len(delays) * 0.99) - 1], "max": delays[-1]}
    return Measure(statistics.median(delays), "ms", details)


def _probes(rig: Rig) -> int:
    return max(5, round(PROBES * rig.lab.scale))


def _probe(rig: Rig, topic: str) -> Sent:
    count = _probes(rig)
    jitter = random.Random(count)  # Uneven gaps keep the probes out of step with any polling.
    pauses = [PROBE_PAUSE_SECONDS * jitter.uniform(0.5, 1.5) for _ in range(count)]
    return rig.emit(topic, count, per_call=1, pauses=pauses)


def idle_latencies(rig: Rig) -> Rounds:
    while True:
        sent = _probe(rig, "noop")
        yield latency_of(sent, rig.finish(sent))


def urgent_latencies(
    rig: Rig, backlog: int = 0, topic: str = "slow", events_a_second: int = SLOW_EVENTS_A_SECOND
) -> Rounds:
    """Latency behind at least `backlog` events, by default with 5 ms handlers, which are left unfinished."""
    a_round = round(events_a_second * (_probes(rig) * PROBE_PAUSE_SECONDS + 1))
    first = rig.emitted
    for events in itertools.chain([max(backlog, a_round)], itertools.repeat(a_round)):
        with rig.frozen():
            rig.emit(topic, events)
            rig.tally.clear()
        rig.wait_for(lambda: rig.tally.count() > 0)
        yield _urgent_latency(rig, range(first, rig.emitted))


def _urgent_latency(rig: Rig, backlog: range) -> Measure:
    sent = _probe(rig, "urgent")
    runs = rig.finish(sent)
    last_probe = max(run.at for run in runs)
    try:
        rig.wait_for(lambda: any(run.at > last_probe for run in rig.tally.runs(backlog)))
    except WorkNotDone as error:
        raise WorkNotDone("The backlog did not outlast the urgent events") from error
    return latency_of(sent, runs)
