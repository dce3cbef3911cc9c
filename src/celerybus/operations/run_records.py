"""Runs as values, with their steps, waits and branches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from celerybus.model.durations import LONGEST
from celerybus.operations.directory import Directory
from celerybus.operations.masking import shown
from celerybus.operations.values import RunRecord, Step
from celerybus.operations.words import several
from celerybus.store.operating import families, subjects
from celerybus.store.operating.paging import AnyRow
from celerybus.store.runs import BRANCH_MARK, IN_DOUBT, StepStatus, is_a_fork

_OF_EACH_FORK = 20
_MOST_BRANCHES = 100  # in all, at any depth
_UNDER_WAY = ("queued", "running", "compensating", "held", "failed")


def runs(directory: Directory, rows: Sequence[AnyRow]) -> list[RunRecord]:
    """Their branches are counted, but not listed."""
    connection = directory.connection
    stored = subjects.steps_of(connection, [row.seq for row in rows])
    forking = {step.run_seq for step in stored if is_a_fork(step.name)}
    counts = families.count_branches(connection, forking) if forking else {}
    steps: defaultdict[int, list[Step]] = defaultdict(list)
    for step in stored:
        steps[step.run_seq].append(_step(step, counts.get((step.run_seq, step.position), {})))
    parents = families.ids_of(connection, {row.parent_seq for row in rows if row.parent_seq})
    return [
        RunRecord(
            row.id,
            directory.name_of(row.handler_id),
            row.key,
            row.status,
            row.error,
            row.undo_reason,
            _arguments(row),
            steps[row.seq],
            row.created_at,
            row.finished_at,
            row.causation_id,
            result=shown(row.result),
            result_problem=row.result_problem,
            waiting_for=None if row.finished_at else _waiting_for(row, steps[row.seq]),
            deadline=row.deadline_at,
            patches=shown(row.patches) or [],
            parent_id=parents.get(row.parent_seq),
            step=row.step_name,
        )
        for row in rows
    ]


def with_branches(directory: Directory, row: AnyRow) -> RunRecord:
    """Nearest first, until there are too many to read."""
    [root] = runs(directory, [row])
    room, pending = _MOST_BRANCHES, [(row.seq, root)]
    for seq, run in pending:
        for step in run.steps:
            if step.branch_counts and room > 0:
                rows = families.some_branches(directory.connection, seq, step.position, min(room, _OF_EACH_FORK))
                step.branches.extend(runs(directory, rows))
                pending += zip((each.seq for each in rows), step.branches, strict=True)
                room -= len(rows)
    return root


def _arguments(row: AnyRow) -> object:
    arguments = shown(row.arguments)
    if isinstance(arguments, dict):
        arguments.pop(BRANCH_MARK, None)
    return arguments


def _step(row: AnyRow, branch_counts: dict[str, int]) -> Step:
    stored = shown(row.result)
    step = Step(row.position, row.name, row.status, None, None, row.at, row.began_at, row.done_at, branch_counts)
    if row.status in (StepStatus.FAILED, *IN_DOUBT) and isinstance(stored, str):
        return replace(step, traceback=stored)
    if row.status == StepStatus.WAITING:
        return replace(step, match=stored, has_timeout=_is_in_sight(row.at, row.began_at))
    return replace(step, result=stored)


def _is_in_sight(end: datetime, start: datetime) -> bool:
    return (end - start).total_seconds() < LONGEST / 2


def _waiting_for(row: AnyRow, steps: list[Step]) -> str | None:
    if row.status == "queued":
        return "a slot among its parent's branches"
    for step in steps:
        if step.status == StepStatus.SLEEPING:
            return f"the end of its sleep, at {_moment(step.at)}"
        if step.status == StepStatus.WAITING:
            events = " or ".join(_event(name, fields) for name, fields in step.match.items())
            return f"{events}, until {_moment(step.at)}" if step.has_timeout else events
    if number := sum(step.branch_counts.get(status, 0) for step in steps for status in _UNDER_WAY):
        return several(number, "branch")
    return None


def _event(name: str, fields: dict[str, object]) -> str:
    return f"{name} with {' and '.join(f'{field} {value}' for field, value in fields.items())}" if fields else name


def _moment(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
