"""The workloads of the comparison, and the target of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import measures
from benchmarks.measures import Measure
from benchmarks.rig import Lab
from benchmarks.systems import SYSTEMS, System

BARE_LOOP = "bare-loop"
PYTHON_PEERS = ("celery", "dramatiq", "dramatiq-one-job", "taskiq", "procrastinate")


@dataclass(frozen=True)
class Target:
    """At least `factor` times the best of `peers`; for a latency, at most. With no factor, only a ratio."""

    factor: float | None
    peers: tuple[str, ...]
    workload: str | None = None
    """The peers' workload, where it is not our own."""


@dataclass(frozen=True)
class Workload:
    title: str
    run: Callable[[Lab, System], Measure]
    targets: tuple[Target, ...]
    systems: tuple[str, ...] = tuple(SYSTEMS)


def drain(topic: str, lab: Lab, system: System, embedded: bool = False, **options: object) -> Measure:
    with lab.rig(system, [topic], "throughput", embedded=embedded, **options) as rig:
        rig.warm_up(topic)
        return measures.drain(rig, topic)


def emit(per_call: int, lab: Lab, system: System, embedded: bool = False, via: str = "") -> Measure:
    with lab.rig(system, ["noop"], embedded=embedded) as rig:
        return measures.emit_rate(rig, per_call, via)


def idle(lab: Lab, system: System, embedded: bool = False) -> Measure:
    with lab.rig(system, ["noop"], "idle", embedded=embedded) as rig:
        rig.warm_up("noop")
        return measures.idle_latency(rig)


def urgent(lab: Lab, system: System, embedded: bool = False) -> Measure:
    with lab.rig(system, ["urgent", "slow"], "urgent", embedded=embedded) as rig:
        rig.warm_up("urgent")
        return measures.urgent_latency(rig)


_ONE_SHAPE = tuple(name for name in SYSTEMS if name != "dramatiq-one-job")

WORKLOADS = {
    "noop": Workload("Drain, no-op handlers", partial(drain, "noop"), (Target(2, ("medusa",)),)),
    "insert": Workload(
        "Drain, each handler inserts a row",
        partial(drain, "insert"),
        (Target(3, ("celery",)), Target(1, PYTHON_PEERS), Target(None, (BARE_LOOP,))),
        (*SYSTEMS, BARE_LOOP),
    ),
    "batch": Workload(
        "The same rows through a batch subscriber (a different handler: one INSERT a batch)",
        partial(drain, "batch"),
        (Target(5, ("medusa",), workload="insert"),),
        ("celerybus",),
    ),
    "emit": Workload(
        "One emit at a time",
        partial(emit, 1),
        (Target(1, ("medusa",)), Target(2, ("dramatiq",)), Target(None, ("dramatiq-one-job",))),
    ),
    "emit-many": Workload("emit_many, 100 a call", partial(emit, 100), (Target(2, ("medusa",)),), _ONE_SHAPE),
    "idle": Workload("Emit to handler, idle, p50", idle, (Target(3, ("celery",)),), _ONE_SHAPE),
    "urgent": Workload(
        "CRITICAL behind a backlog of 5 ms handlers, p50", urgent, (Target(2, ("celery",)),), _ONE_SHAPE
    ),
    "async": Workload(
        "Drain, async handlers that wait 50 ms",
        partial(drain, "wait"),
        (Target(1, ("taskiq",)),),
        ("celerybus", "taskiq"),
    ),
}
