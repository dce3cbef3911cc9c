"""The state of the bus at this moment."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from celerybus.model.names import matches
from celerybus.model.priorities import LEVELS, level_of
from celerybus.operations.directory import Directory
from celerybus.operations.problems import problems_in
from celerybus.operations.values import (
    UNFINISHED_STATES,
    Backlog,
    HandlerStatus,
    LevelStatus,
    Process,
    Status,
    Unwanted,
)
from celerybus.store.operating import listing, survey
from celerybus.store.operating.access import current_time
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind

COUNT_CAP = 50_000
MAX_WAIT = 300.0

# Workers say every 10 s which handlers they have.
UNSEEN_FOR = 30.0

Levels = defaultdict[str, Backlog]


def level_name(priority: int) -> str:
    return level_of(priority).name.lower()


def status(directory: Directory, cap: int, max_wait: float) -> Status:
    connection = directory.connection
    now = current_time(connection)
    processes = _processes(survey.live_processes(connection))
    workers = [process for process in processes if process.role == "worker"]
    handlers = _handlers(directory, now, cap, any_worker=bool(workers))

    events: Levels = defaultdict(Backlog)
    for row, tally in _tallies(survey.outbox_backlog(connection, cap), now, cap):
        _add(events[level_name(row.priority)], tally)
    levels = [
        LevelStatus(
            name,
            int(level),
            sum(name in worker.levels for worker in workers),
            _total(handler.levels[name] for handler in handlers if name in handler.levels),
            events[name],
        )
        for level in LEVELS
        for name in [level_name(level)]
    ]
    patterns = {pattern for handler in handlers for pattern in handler.patterns}
    unwanted = [
        Unwanted(row.name, row.events, row.last_at)
        for row in survey.unwanted_names(connection)
        if not any(matches(pattern, row.name) for pattern in patterns)
    ]
    problems = problems_in(levels, handlers, processes, unwanted, max_wait)
    healthy = all(problem.severity != "error" for problem in problems)
    backlog = _total(level.backlog for level in levels)
    return Status(now, healthy, problems, backlog, levels, handlers, processes, unwanted)


def _handlers(directory: Directory, now: datetime, cap: int, *, any_worker: bool) -> list[HandlerStatus]:
    connection = directory.connection
    backlogs: defaultdict[int, Levels] = defaultdict(lambda: defaultdict(Backlog))
    counted = [survey.backlog_of(connection, handler_id, cap) for handler_id in listing.busy_handlers(connection)]
    for rows in (*counted, survey.scheduled_backlog(connection, cap)):
        for row, tally in _tallies(rows, now, cap):
            _add(backlogs[row.handler_id][level_name(row.priority)], tally)
    patterns = defaultdict(list)
    for row in survey.all_subscriptions(connection):
        patterns[row.handler_id].append(row.pattern)
    return [
        HandlerStatus(
            kind,
            row.name,
            row.paused,
            any_worker and is_recent(row.seen_at, now),
            row.seen_at,
            patterns[row.id],
            row.timetable,
            _total(backlogs[row.id].values()),
            dict(backlogs[row.id]),
        )
        for kind in Kind
        for row in directory.by_id.values()
        if row.kind == kind and (row.seen_at is not None or backlogs[row.id])  # the rest are retired
    ]


def is_recent(seen_at: datetime | None, now: datetime) -> bool:
    return seen_at is not None and (now - seen_at).total_seconds() < UNSEEN_FOR


def _tallies(rows: Sequence[AnyRow], now: datetime, cap: int) -> Iterable[tuple[AnyRow, Backlog]]:
    in_part: Counter[str] = Counter()
    for row in rows:
        in_part[row.part] += row.number
    for row in rows:
        wait = max(0.0, (now - row.oldest).total_seconds()) if row.state == "waiting" and row.oldest else None
        yield row, Backlog(**{row.state: row.number}, oldest_wait=wait, capped=in_part[row.part] >= cap)


def _add(total: Backlog, more: Backlog) -> None:
    for state in UNFINISHED_STATES:
        setattr(total, state, getattr(total, state) + getattr(more, state))
    if more.oldest_wait is not None:
        total.oldest_wait = max(total.oldest_wait or 0.0, more.oldest_wait)
    total.capped |= more.capped


def _total(backlogs: Iterable[Backlog]) -> Backlog:
    total = Backlog()
    for backlog in backlogs:
        _add(total, backlog)
    return total


def _processes(rows: Sequence[AnyRow]) -> list[Process]:
    children = Counter(row.parent_id for row in rows if row.role == "child")
    return [
        Process(
            row.role,
            row.host,
            row.pid,
            children[row.id],
            [level_name(level) for level in LEVELS if level.queue in (row.queues or "").split(",")],
            row.started_at,
            row.seen_at,
        )
        for row in rows
        if row.role != "child"
    ]


def of_handler(directory: Directory, row: AnyRow) -> HandlerStatus:
    for handler in status(directory, COUNT_CAP, MAX_WAIT).handlers:
        if (handler.kind, handler.name) == (row.kind, row.name):
            return handler
    return HandlerStatus(Kind(row.kind), row.name, row.paused, False, None, [], None, Backlog(), {})  # retired
