"""Metrics read from the database at each scrape, so they hold for all workers and outlive each of them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from celerybus.bus import Bus
from celerybus.model.outcomes import Outcome
from celerybus.operations import DURATION_BOUNDS, Unavailable, Views
from celerybus.operations.problems import CODES
from celerybus.operations.values import UNFINISHED_STATES, HandlerStatus, LevelStatus, Status, Sum

log = logging.getLogger("celerybus.metrics")

Labels = tuple[str, ...]

_HANDLER = ("kind", "handler")


class BusCollector(Collector):
    def __init__(self, bus: Bus) -> None:
        self._views = Views(bus)

    def describe(self) -> Iterable[Metric]:
        """Keeps a registry from reading the database when this is registered."""
        return []

    def collect(self) -> Iterable[Metric]:
        """An outage shows as one gauge, and leaves the registry's other metrics working."""
        try:
            status, totals = self._views.status(exact=True), self._views.totals()
        except Unavailable as error:
            log.warning("%s", error)
            return [_database_up(False)]
        return [_database_up(True), *_of_handlers(status), *_of_bus(status), *_of_attempts(status, totals)]


def registry_of(bus: Bus) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(BusCollector(bus))
    return registry


def _gauge(name: str, meaning: str, labels: Labels, values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(f"celerybus_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _database_up(up: bool) -> Metric:
    return _gauge("database_up", "1 if the bus's database answered.", (), {(): up})


def _of_handlers(status: Status) -> Iterator[Metric]:
    handlers: dict[Labels, HandlerStatus] = {(each.kind.value, each.name): each for each in status.handlers}
    backlog = {
        (*key, state): getattr(each.backlog, state) for key, each in handlers.items() for state in UNFINISHED_STATES
    }
    yield _gauge("deliveries", "Unfinished and failed deliveries.", (*_HANDLER, "state"), backlog)
    waits = {key: each.backlog.oldest_wait or 0 for key, each in handlers.items()}
    yield _gauge("oldest_wait_seconds", "How long the oldest due delivery has waited.", _HANDLER, waits)
    yield _gauge("paused", "1 if it is paused.", _HANDLER, {key: each.paused for key, each in handlers.items()})


def _of_bus(status: Status) -> Iterator[Metric]:
    levels: dict[Labels, LevelStatus] = {(level.name,): level for level in status.levels}
    due = {key: each.backlog.waiting + each.events.waiting for key, each in levels.items()}
    yield _gauge("level_waiting", "Due deliveries, and events that are not fanned out yet.", ("level",), due)
    waits = {key: max(each.backlog.oldest_wait or 0, each.events.oldest_wait or 0) for key, each in levels.items()}
    yield _gauge("level_oldest_wait_seconds", "How long the oldest of those has waited.", ("level",), waits)
    workers = {key: each.workers for key, each in levels.items()}
    yield _gauge("level_workers", "Live workers that take the level's queue.", ("level",), workers)
    roles = Counter(process.role for process in status.processes)
    yield _gauge(
        "processes", "Live workers and beats.", ("role",), {(role,): roles[role] for role in ("worker", "beat")}
    )
    codes = Counter(problem.code for problem in status.problems)
    yield _gauge("problems", "What `celerybus status` reports.", ("code",), {(code,): codes[code] for code in CODES})


def _of_attempts(status: Status, totals: Sequence[Sum]) -> Iterator[Metric]:
    # Every series starts at zero, or `increase()` would miss a handler's first failure.
    by_handler: dict[Labels, list[Sum]] = {(each.kind.value, each.name): [] for each in status.handlers}
    by_level: defaultdict[Labels, list[Sum]] = defaultdict(list, {(level.name,): [] for level in status.levels})
    for total in totals:
        by_handler.setdefault((str(total.kind), str(total.handler)), []).append(total)
        by_level[str(total.level),].append(total)

    attempts = CounterMetricFamily("celerybus_attempts", "Attempts that have ended.", labels=(*_HANDLER, "outcome"))
    durations = HistogramMetricFamily("celerybus_attempt_duration_seconds", "How long attempts ran.", labels=_HANDLER)
    bounds = [*map(str, DURATION_BOUNDS), "+Inf"]
    for key, sums in by_handler.items():
        for outcome in Outcome:
            attempts.add_metric((*key, outcome.value), sum(each.attempts for each in sums if each.outcome == outcome))
        counts = [sum(each.attempts for each in sums if each.bucket == bucket) for bucket in range(len(bounds))]
        durations.add_metric(key, list(zip(bounds, accumulate(counts), strict=True)), sum(s.duration for s in sums))

    waits = SummaryMetricFamily("celerybus_wait_seconds", "From falling due to being claimed.", labels=("level",))
    for key, sums in by_level.items():
        waits.add_metric(key, sum(each.attempts for each in sums), sum(each.waited for each in sums))
    yield from (attempts, durations, waits)
