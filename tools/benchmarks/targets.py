"""What celerybus aims at, and how a run's figures compare with that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.lab import CLOUD, LOOPBACK, Place
from benchmarks.session import Results

DRAMATIQ = ("dramatiq", "dramatiq-one-job")


@dataclass(frozen=True)
class Target:
    """At least `factor` times the best of `peers`; for a cost, at most.

    With no peers the factor is the figure itself, and with no factor the row is only reported.
    """

    place: Place
    workload: str
    peers: tuple[str, ...] = ()
    factor: float | None = None
    ours: str = "celerybus"
    detail: str | None = None
    """What is compared, where that is not the measure's value."""
    their_workload: str | None = None


TARGETS = (
    Target(CLOUD, "wait", DRAMATIQ, 2),
    Target(CLOUD, "wait", ("medusa",), 1),
    Target(CLOUD, "rows", ("pgqueuer", *DRAMATIQ, "taskiq"), 1.2),
    Target(CLOUD, "rows", ("medusa",), 1),
    Target(CLOUD, "workflows", ("dbos",), 3),
    Target(CLOUD, "workflows", ("dbos-transactions",)),
    Target(CLOUD, "idle", ("pgqueuer",), 1.25),
    Target(CLOUD, "idle", ("pgqueuer",), 2, detail="p99"),
    Target(CLOUD, "urgent", ("pgqueuer",), 1.25),
    Target(CLOUD, "urgent", ("pgqueuer",), 2, detail="p99"),
    Target(CLOUD, "kill-quick"),
    Target(CLOUD, "kill-1ms"),
    Target(CLOUD, "kill-threads"),
    Target(LOOPBACK, "wait", DRAMATIQ, 2),
    Target(LOOPBACK, "wait", ("medusa",), 1),
    Target(LOOPBACK, "threads-pool", ("celery",), 1),
    Target(LOOPBACK, "prefork-pool", ("celery",), 1),
    Target(LOOPBACK, "workflows", ("dbos",), 4),
    Target(LOOPBACK, "workflows", ("dbos-transactions",)),
    Target(LOOPBACK, "webhooks", ("celery",), 10),
    Target(LOOPBACK, "one-key", factor=1299),
    Target(LOOPBACK, "noop", ("graphile", "medusa"), 2),
    Target(LOOPBACK, "noop", ("celerybus",), 0.75, ours="celerybus-info"),
    Target(LOOPBACK, "insert", ("medusa",)),
    Target(LOOPBACK, "emit", ("medusa",), 1),
    Target(LOOPBACK, "emit", ("celerybus",), 0.8, ours="celerybus-aemit"),
)
# These are printed too where a run has their figures, but `--targets` leaves them out, to stay short.
FURTHER_TARGETS = (
    Target(LOOPBACK, "insert", ("celery",), 3),
    Target(LOOPBACK, "insert", ("celery", *DRAMATIQ, "taskiq", "procrastinate", "pgqueuer"), 1),
    Target(LOOPBACK, "batch", ("medusa",), 5, their_workload="insert"),
    Target(LOOPBACK, "emit", ("dramatiq",), 2),
    Target(LOOPBACK, "emit-many", ("medusa",), 2),
    Target(LOOPBACK, "idle", ("celery",), 3),
    Target(LOOPBACK, "urgent", ("celery",), 2),
    Target(LOOPBACK, "async", ("taskiq",), 1),
)


def is_targeted(place: Place, workload: str, system: str) -> bool:
    return any(
        (place, workload) == (each.place, each.workload) and system in (each.ours, *each.peers) for each in TARGETS
    )


def is_cost(unit: str) -> bool:
    return unit == "queries/s" or not unit.endswith("/s")


def value_of(measure: dict[str, Any], detail: str | None = None) -> float:
    value: float = measure["details"][detail] if detail else measure["value"]
    return value


@dataclass(frozen=True)
class Outcome:
    target: Target
    unit: str
    ours: float
    peer: str | None
    theirs: float

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def outcome(target: Target, results: Results) -> Outcome | None:
    """None unless the run has a figure of ours, and one of a peer where the target names any."""
    row = results["measures"].get(f"{target.place}/{target.workload}", {})
    their_row = results["measures"].get(f"{target.place}/{target.their_workload or target.workload}", {})
    theirs = {peer: value_of(their_row[peer], target.detail) for peer in target.peers if peer in their_row}
    if target.ours not in row or (target.peers and not theirs):
        return None
    unit = row[target.ours]["unit"]
    best = (min if is_cost(unit) else max)(theirs, key=theirs.__getitem__, default=None)
    return Outcome(target, unit, value_of(row[target.ours], target.detail), best, theirs[best] if best else 1)


def outcomes(results: Results) -> Iterator[Outcome]:
    return filter(None, (outcome(target, results) for target in (*TARGETS, *FURTHER_TARGETS)))
