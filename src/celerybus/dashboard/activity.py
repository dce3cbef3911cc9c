"""The sums of recent attempts, as the three charts and as a figure for each handler."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from celerybus.dashboard import charts, wording
from celerybus.model.priorities import LEVELS
from celerybus.operations import Views
from celerybus.operations.values import FINISHED_STATES, Sum

_RETRIED = ("retrying", "crashed")
_FAILURES = (*_RETRIED, "failed")


class Window(NamedTuple):
    label: str
    slots: int
    step: int  # minutes to a slot


WINDOWS = {
    "15m": Window("15 min", 15, 1),
    "1h": Window("1 h", 60, 1),
    "6h": Window("6 h", 36, 10),
    "24h": Window("24 h", 48, 30),
}


class Tally(list[Sum]):
    def attempts(self, outcomes: Collection[str] | None = None) -> int:
        return sum(each.attempts for each in self if outcomes is None or each.outcome in outcomes)

    @property
    def finished(self) -> int:
        return self.attempts(FINISHED_STATES)

    @property
    def failed(self) -> int:
        return self.attempts(_FAILURES)

    @property
    def mean_duration(self) -> float | None:
        return sum(each.duration for each in self) / self.attempts() if self else None

    def mean_wait(self, level: str | None = None) -> float | None:
        at_level = Tally(each for each in self if level in (None, each.level))
        return sum(each.waited for each in at_level) / at_level.attempts() if at_level else None


@dataclass(frozen=True, slots=True)
class Activity:
    window: Window
    total: Tally
    throughput: charts.Chart
    failures: charts.Chart
    waits: charts.Chart


def activity(views: Views, window_name: str | None, handler: str | None = None) -> Activity:
    window = WINDOWS.get(window_name or "", WINDOWS["1h"])
    sums = views.series(window.slots * window.step, handler=handler)
    return drawn(sums, window, views.now())


def drawn(sums: Sequence[Sum], window: Window, now: datetime) -> Activity:
    # Slots begin at round times, so a bar keeps its height from one refresh to the next.
    length = window.step * 60
    last = int(now.timestamp() // length)
    slots = {number: Tally() for number in range(last - window.slots + 1, last + 1)}
    for each in sums:
        slots.get(int((each.minute or now).timestamp() // length), Tally()).append(each)
    labels = [f"{datetime.fromtimestamp(number * length, UTC):%H:%M} UTC" for number in slots]

    def series(measure: Callable[..., float | None], **arguments: object) -> charts.Series:
        return {name: [measure(slot, argument) for slot in slots.values()] for name, argument in arguments.items()}

    finished = series(Tally.attempts, done=["done"], other=set(FINISHED_STATES) - {"done"})
    levels = {level.name.lower(): level.name.lower() for level in LEVELS}
    return Activity(
        window,
        Tally(each for slot in slots.values() for each in slot),
        charts.bars(finished, labels, wording.compact),
        charts.bars(series(Tally.attempts, failed=["failed"], retried=_RETRIED), labels, wording.compact),
        charts.lines(series(Tally.mean_wait, **levels), labels, wording.span),
    )


def last_hour(views: Views) -> defaultdict[tuple[str, str], Tally]:
    """By each handler's kind and name."""
    tallies: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
    for each in views.recent(60):
        tallies[str(each.kind), str(each.handler)].append(each)
    return tallies
