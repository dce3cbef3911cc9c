"""All unfinished work and all live processes, counted at one moment."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from celerybus.model.names import matches
from celerybus.model.priorities import LEVELS, level_of
from celerybus.operations.directory import Directory
from celerybus.operations.values import UNFINISHED_STATES, Backlog, HandlerStatus, LevelStatus, Process, Unwanted
from celerybus.store.operating import listing, survey
from celerybus.store.operating.access import current_time
from celerybus.store.operating.paging import AnyRow
from celerybus.store.processes import LEASE
from celerybus.store.tables import Kind

COUNT_CAP = 50_000

# Workers say every 10 s which handlers they have.
UNSEEN_FOR = 30.0

Backlogs = defaultdict[str, Backlog]


def level_name(priority: int) -> str:
    return level_of(priority).name.lower()


def is_recent(seen_at: datetime | None, now: datetime) -> bool:
    return seen_at is not None and (now - seen_at).total_seconds() < UNSEEN_FOR


def levels_of(worker: AnyRow) -> list[str]:
    return [level_name(level) for level in LEVELS if level.queue in (worker.queues or "").split(",")]


def total(backlogs: Iterable[Backlog]) -> Backlog:
    summed = Backlog()
    for backlog in backlogs:
        _add(summed, backlog)
    return summed


class Census:
    def __init__(self, directory: Directory, cap: int | None = None) -> None:
        connection = directory.connection
        self.directory, self.at, self._cap = directory, current_time(connection), cap or COUNT_CAP
        # Read before and after the claims, so that a process which came or went meanwhile is known as their owner.
        earlier = survey.all_processes(connection)
        self.claims: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by handler, and then by process
        backlogs = self._count_deliveries()
        self.known_processes = {row.id: row for row in (*earlier, *survey.all_processes(connection))}
        self.live = [
            row for row in self.known_processes.values() if self.silence_of(row) < LEASE and row.last_seen_doing is None
        ]
        self.workers = [row for row in self.live if row.role == "worker"]

        by_level: Backlogs = defaultdict(Backlog)
        by_name: Backlogs = defaultdict(Backlog)
        for row, tally in self._tallies(survey.outbox_backlog(connection, self._cap)):
            _add(by_level[level_name(row.priority)], tally)
            _add(by_name[row.name], tally)
        self.events = total(by_level.values())
        self.handlers = self._handlers(backlogs, by_name)  # by id
        self.levels = [
            LevelStatus(
                name,
                int(level),
                sum(name in levels_of(worker) for worker in self.workers),
                total(handler.levels[name] for handler in self.handlers.values() if name in handler.levels),
                by_level[name],
            )
            for level in LEVELS
            for name in [level_name(level)]
        ]

    def seconds_since(self, moment: datetime) -> float:
        return max(0.0, (self.at - moment).total_seconds())

    def silence_of(self, process: AnyRow) -> float:
        """A worker answers for its pool processes, which a handler may keep from sending their own heartbeat."""
        has_died = process.last_seen_doing is not None
        parent = process if has_died else self.known_processes.get(process.parent_id, process)
        return self.seconds_since(max(process.seen_at, parent.seen_at))

    def processes(self) -> list[Process]:
        children = Counter(row.parent_id for row in self.live if row.role == "child")
        return [
            Process(row.role, row.host, row.pid, children[row.id], levels_of(row), row.started_at, row.seen_at)
            for row in self.live
            if row.role != "child"
        ]

    def unwanted(self) -> list[Unwanted]:
        patterns = {pattern for handler in self.handlers.values() for pattern in handler.patterns}
        return [
            Unwanted(row.name, row.events, row.last_at)
            for row in survey.unwanted_names(self.directory.connection)
            if not any(matches(pattern, row.name) for pattern in patterns)
        ]

    def of_handler(self, row: AnyRow) -> HandlerStatus:
        retired = HandlerStatus(Kind(row.kind), row.name, row.paused, False, None, [], None, Backlog(), {})
        return self.handlers.get(row.id, retired)

    def _count_deliveries(self) -> defaultdict[int, Backlogs]:
        connection = self.directory.connection
        backlogs: defaultdict[int, Backlogs] = defaultdict(lambda: defaultdict(Backlog))
        busy = listing.busy_handlers(connection)
        scheduled = survey.scheduled_backlog(connection, self._cap)
        for rows in (*(survey.backlog_of(connection, handler_id, self._cap) for handler_id in busy), scheduled):
            for row, tally in self._tallies(rows):
                _add(backlogs[row.handler_id][level_name(row.priority)], tally)
                if row.state == "running":
                    self.claims[row.handler_id][row.process_id] += row.number
        # All handlers share the count of scheduled work, so any of them may have more beyond its end.
        self._uncounted = set(busy) if sum(row.number for row in scheduled) >= self._cap else set()
        return backlogs

    def _handlers(self, backlogs: defaultdict[int, Backlogs], events: Backlogs) -> dict[int, HandlerStatus]:
        patterns = defaultdict(list)
        for row in survey.all_subscriptions(self.directory.connection):
            patterns[row.handler_id].append(row.pattern)
        return {
            row.id: HandlerStatus(
                kind,
                row.name,
                row.paused,
                bool(self.workers) and is_recent(row.seen_at, self.at),
                row.seen_at,
                patterns[row.id],
                row.timetable,
                total([*backlogs[row.id].values(), Backlog(capped=row.id in self._uncounted)]),
                dict(backlogs[row.id]),
                total(
                    [
                        *(tally for name, tally in events.items() if any(matches(p, name) for p in patterns[row.id])),
                        Backlog(capped=self.events.capped and kind is Kind.SUBSCRIBER),
                    ]
                ),
            )
            for kind in Kind
            for row in self.directory.by_id.values()
            if row.kind == kind and (row.seen_at is not None or backlogs[row.id])  # the rest are retired
        }

    def _tallies(self, rows: Sequence[AnyRow]) -> Iterable[tuple[AnyRow, Backlog]]:
        in_part: Counter[str] = Counter()
        for row in rows:
            in_part[row.part] += row.number
        for row in rows:
            wait = self.seconds_since(row.oldest) if row.state == "waiting" and row.oldest else None
            yield row, Backlog(**{row.state: row.number}, oldest_wait=wait, capped=in_part[row.part] >= self._cap)


def _add(summed: Backlog, more: Backlog) -> None:
    for state in UNFINISHED_STATES:
        setattr(summed, state, getattr(summed, state) + getattr(more, state))
    if more.oldest_wait is not None:
        summed.oldest_wait = max(summed.oldest_wait or 0.0, more.oldest_wait)
    summed.capped |= more.capped
