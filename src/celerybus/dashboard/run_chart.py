"""A run's steps, waits and branches as bars on one axis of time."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from celerybus.dashboard import wording
from celerybus.operations.values import RunRecord, Step
from celerybus.operations.words import several

_THINNEST = 0.6  # percent: a step of a millisecond still shows beside a wait of weeks
_DEEPEST = 4
_TICKS = 4


@dataclass(frozen=True, slots=True)
class Row:
    kind: str  # step, wait, fork, branch or more
    label: str
    status: str
    depth: int
    start: datetime
    end: datetime
    undone_at: datetime | None = None
    run_id: str | None = None  # a branch's own, or for `more` the parent's

    @property
    def length(self) -> str:
        return wording.span((self.end - self.start).total_seconds())


class RunChart:
    def __init__(self, run: RunRecord, now: datetime) -> None:
        self._now, self._start = now, run.created_at
        self.rows = list(self._rows_of(run, 0))
        last = max([run.finished_at or now, *(row.undone_at or row.end for row in self.rows)])
        self._length = max((last - self._start).total_seconds(), 0.001)
        self.ticks = ["0", *(wording.span(self._length * each / _TICKS) for each in range(1, _TICKS + 1))]

    def left(self, moment: datetime) -> str:
        return f"{min(max(self._percent(moment), 0), 100 - _THINNEST):.2f}%"

    def width(self, row: Row) -> str:
        return f"{max(self._percent(row.end) - self._percent(row.start), _THINNEST):.2f}%"

    def _percent(self, moment: datetime) -> float:
        return 100 * (moment - self._start).total_seconds() / self._length

    def _rows_of(self, run: RunRecord, depth: int) -> Iterator[Row]:
        for step in run.steps:
            if step.branch_counts:
                yield from self._fork(run, step, depth)
            else:
                yield self._step(step, depth)

    def _step(self, step: Step, depth: int) -> Row:
        is_open = step.status in ("sleeping", "waiting", "started")
        start, end = step.began_at or min(step.at, self._now), self._now if is_open else step.done_at or step.at
        kind = "wait" if step.is_a_pause else "step"
        status = "timed out" if step.has_timed_out else step.status
        return Row(kind, _label(step), status, depth, start, end, step.at if step.status == "compensated" else None)

    def _fork(self, parent: RunRecord, step: Step, depth: int) -> Iterator[Row]:
        start, inner = step.began_at or step.at, min(depth + 1, _DEEPEST)
        end = max((each.finished_at or self._now for each in step.branches), default=start)
        yield Row("fork", _label(step), step.standing, depth, start, end)
        for branch in step.branches:
            label = f"{branch.step or branch.workflow} {wording.in_brief(branch.arguments)}"
            began = min((each.began_at for each in branch.steps if each.began_at), default=branch.created_at)
            yield Row("branch", label, branch.status, inner, began, branch.finished_at or self._now, run_id=branch.id)
            if branch.step is None:
                yield from self._rows_of(branch, min(inner + 1, _DEEPEST))
        if more := sum(step.branch_counts.values()) - len(step.branches):
            yield Row("more", f"and {several(more, 'more branch')}", "", inner, start, start, run_id=parent.id)


def _label(step: Step) -> str:
    return step.name[1:-1] if step.name.startswith("(") else step.name
