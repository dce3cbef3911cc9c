"""Whether work is moving although workers are up, and if not, why."""

import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Literal

from celerybus.model.outcomes import Outcome
from celerybus.operations.census import Census, level_name, levels_of
from celerybus.operations.directory import delivery_id
from celerybus.operations.jobs import tick_after
from celerybus.operations.values import Backlog, LevelStatus, Problem
from celerybus.operations.words import listed, one_line, several, span
from celerybus.store import attempts, shared_limits, wake_ups
from celerybus.store.operating import partitions, survey
from celerybus.store.operating.paging import AnyRow
from celerybus.store.wake_ups import Lane

# In seconds. Each is longer than the workers need to mend such a thing by themselves.
STALLED_AFTER = 45.0
TROUBLED_AFTER = 20.0
OWNERLESS_AFTER = 20.0
SLOW_AFTER = 300.0

_INTERRUPTIONS = (Outcome.INTERRUPTED, Outcome.CRASHED)
_IN_A_ROW = 3
_INTERRUPTED_WITHIN = 3600.0
_MOST_LOOKED_INTO = 50
_WAKE_UP_IS_RESENT_WITHIN = 10.0

_CLAIMS, _TIME_LIMIT = "claims of ", "time limit of "


class Movement:
    def __init__(self, census: Census, max_wait: float | None = None) -> None:
        """With `max_wait`, long waits are not judged here."""
        self._slow_after = SLOW_AFTER if max_wait is None else float("inf")
        self._census, self._connection = census, census.directory.connection
        self._attempts = survey.last_attempts(self._connection)
        self._fresh_attempts = [row for row in self._attempts if census.seconds_since(row.at) < STALLED_AFTER]
        self._sharing = shared_limits.waiting_handlers(self._connection, STALLED_AFTER)
        self._troubles: defaultdict[str, list[tuple[float, str, AnyRow]]] = defaultdict(list)
        for process in census.live:
            for trouble in json.loads(process.troubles or "[]"):
                if trouble["seconds"] >= TROUBLED_AFTER:
                    self._troubles[trouble["what"]].append((trouble["seconds"], trouble["error"], process))

    def is_moving(self, handler_id: int) -> bool:
        """It is running, has just run, or has made all the calls that its limits allow."""
        return (
            any(self._is_alive(process_id) for process_id in self._census.claims[handler_id])
            or any(each.handler_id == handler_id for each in self._fresh_attempts)
            or self._is_at_its_rate(handler_id)
            or handler_id in self._sharing
            or self._are_its_partitions_held(handler_id)
        )

    def behind(self, severity: Literal["error", "warning"], handler_id: int) -> Problem:
        handler = self._census.handlers[handler_id]
        how = self._why_behind(handler_id)
        message = f"The {handler.kind} {handler.name} is behind{how}: {_waiting(handler.backlog, 'delivery')}."
        return Problem(severity, "slow", message)

    def _why_behind(self, handler_id: int) -> str:
        if handler_id in self._sharing:
            return f", at the limit {self._census.directory.by_id[handler_id].shared_limit}"
        if self._is_at_its_rate(handler_id):
            return ", at its rate limit"
        if (partitions.first_due_in(self._connection, handler_id) or 0) > 0:
            return ", while its partitions wait for their rates or batches"
        return ", but moving" * self.is_moving(handler_id)

    def _is_at_its_rate(self, handler_id: int) -> bool:
        row = self._census.directory.by_id[handler_id]
        edge = self._census.at.timestamp() - STALLED_AFTER - (row.longest_wait or 0)
        return bool(
            sum(calls for at, calls in json.loads(row.recent_calls or "[]") if at > edge) >= (row.rate_calls or 1)
        )

    def _are_its_partitions_held(self, handler_id: int) -> bool:
        """Each waits for its rate or its batch, or has only just stopped doing so."""
        if self._census.directory.by_id[handler_id].scheme is None:
            return False
        due_in = partitions.first_due_in(self._connection, handler_id)
        return due_in is not None and due_in > -STALLED_AFTER

    def is_held_back(self, handler_id: int) -> bool:
        """At every level, its work is gathering for a batch, or waits for more urgent work that moves."""
        backlogs = self._census.handlers[handler_id].levels
        for level in self._census.levels:
            takers = [worker for worker in self._census.workers if level.name in levels_of(worker)]
            outranked = takers and all(self._is_on_more_urgent(worker, level) for worker in takers)
            if not outranked and self._is_overdue(handler_id, backlogs.get(level.name, Backlog())):
                return False
        return True

    def problems(self) -> Iterator[Problem]:
        for what, reports in self._troubles.items():
            yield _trouble(what, reports)
        if self._census.workers:
            yield from self._ownerless()
        yield from self._interrupted()

    def stalls(self) -> dict[object, Problem]:
        """By what stands at the head of the queue, so that two looks agree only if it has not moved."""
        return self._of_events() | self._of_deliveries() | self._of_ticks() | self._of_long_waits()

    def _of_ticks(self) -> dict[object, Problem]:
        census, found = self._census, dict[object, Problem]()
        up_since = min((row.started_at for row in census.live if row.role == "beat"), default=None)
        if "ticker" in self._troubles or up_since is None:
            return found
        for handler_id, job in census.handlers.items():
            row = census.directory.by_id[handler_id]
            due = _owed_since(row, up_since) if job.timetable and job.live and not job.paused else None
            if due and census.seconds_since(due) > STALLED_AFTER:
                message = f"A beat is up, but makes no ticks of the job {job.name}. Restart it with the workers' code."
                found["tick", handler_id, row.last_tick] = Problem("error", "no-tick", message)
        return found

    def _of_events(self) -> dict[object, Problem]:
        events = self._census.events
        if not self._settled() or (events.oldest_wait or 0) <= STALLED_AFTER or "fan-out" in self._troubles:
            return {}
        message = f"Workers are up, but give no new events to subscribers: {_waiting(events, 'event')}."
        head = "events", survey.next_events(self._connection)  # not their time, which a whole bulk emit shares
        return {head: Problem("error", "stalled", f"{message} Look at their logs, or restart them.")}

    def _of_long_waits(self) -> dict[object, Problem]:
        return {
            ("slow", handler_id, self._due_since(handler.backlog)): self.behind("error", handler_id)
            for handler_id, handler in self._census.handlers.items()
            if handler.live and not handler.paused and (handler.backlog.oldest_wait or 0) > self._slow_after
            if not self.is_moving(handler_id) and not self.is_held_back(handler_id)
        }

    def _of_deliveries(self) -> dict[object, Problem]:
        census, found = self._census, dict[object, Problem]()
        if "broker" in self._troubles:
            return found
        for handler_id, handler in census.handlers.items():
            what = f"{handler.kind} {handler.name}"
            if handler.paused or not handler.live or self.is_moving(handler_id) or _CLAIMS + what in self._troubles:
                continue
            for level in census.levels:
                backlog = handler.levels.get(level.name, Backlog())
                if self._is_overdue(handler_id, backlog) and self._has_room(level):
                    message = f"Workers are up, but do not start the {what}: {_waiting(backlog, 'delivery')}."
                    cause = self._cause(Lane(handler_id, level.priority))
                    found[handler_id, self._due_since(backlog)] = Problem("error", "stalled", f"{message} {cause}")
                    break
        return found

    def _due_since(self, backlog: Backlog) -> object:
        return self._census.at - timedelta(seconds=backlog.oldest_wait or 0)

    def _settled(self) -> list[AnyRow]:
        return [row for row in self._census.workers if self._census.seconds_since(row.started_at) > STALLED_AFTER]

    def _is_overdue(self, handler_id: int, backlog: Backlog) -> bool:
        row = self._census.directory.by_id[handler_id]
        gathers_for = (row.longest_wait or 0) if backlog.waiting < (row.batch_size or 0) else 0
        return (backlog.oldest_wait or 0) > STALLED_AFTER + gathers_for

    def _is_alive(self, process_id: int) -> bool:
        process = self._census.known_processes.get(process_id)
        return process is not None and self._census.silence_of(process) < OWNERLESS_AFTER

    def _has_room(self, level: LevelStatus) -> bool:
        """Whether a worker that takes this level is neither full nor working off a more urgent backlog."""
        census = self._census
        busy = {process_id for claims in census.claims.values() for process_id in claims}
        for worker in self._settled():
            pool = {row.id for row in census.live if row.parent_id == worker.id} or {worker.id}
            if level.name in levels_of(worker) and not pool <= busy and not self._is_on_more_urgent(worker, level):
                return True
        return False

    def _is_on_more_urgent(self, worker: AnyRow, level: LevelStatus) -> bool:
        moving = {level_name(row.level) for row in self._fresh_attempts}.intersection(levels_of(worker))
        return any(
            other.priority < level.priority and other.name in moving and other.backlog.running and other.backlog.waiting
            for other in self._census.levels
        )

    def _cause(self, lane: Lane) -> str:
        queue, age = f"events.{level_name(lane.level)}", wake_ups.ages(self._connection).get(lane)
        if age is None:
            return "No wake-up is on its way for it. Look at the workers' logs, or restart them."
        if age < _WAKE_UP_IS_RESENT_WITHIN:
            return (
                f"Its wake-ups leave the queue {queue} and start nothing: its task is not registered in the worker "
                "that takes them, or other tasks fill that worker's pool."
            )
        return (
            f"Its wake-up was sent {span(age)} ago: the broker is down, no worker consumes the queue {queue}, "
            "or other tasks fill the workers' pools."
        )

    def _ownerless(self) -> Iterator[Problem]:
        for handler_id, handler in self._census.handlers.items():
            claims = self._census.claims[handler_id].items()
            if lost := sum(number for process_id, number in claims if not self._is_alive(process_id)):
                message = (
                    f"The {handler.kind} {handler.name} has {several(lost, 'delivery')} claimed by no live process"
                )
                yield Problem("error", "no-owner", f"{message}, and not freed yet. If this lasts, restart a worker.")

    def _interrupted(self) -> Iterator[Problem]:
        lately = {
            row.handler_id
            for row in self._attempts
            if row.outcome in _INTERRUPTIONS and self._census.seconds_since(row.at) < _INTERRUPTED_WITHIN
        }
        for handler_id, handler in self._census.handlers.items():
            if handler_id not in lately or handler.paused:
                continue
            details = {}
            for subject in survey.soon_after_an_error(self._connection, handler_id, _MOST_LOOKED_INTO):
                last = attempts.latest(self._connection, handler_id, subject, _IN_A_ROW)
                if sum(attempt.outcome in _INTERRUPTIONS for attempt in last) == _IN_A_ROW:
                    details[delivery_id(handler_id, subject)] = last[-1].detail or ""
            if details:
                which, why = listed(list(details), 3), one_line(next(iter(details.values())))
                message = f"The {handler.kind} {handler.name} is interrupted again and again ({which}): {why}"
                yield Problem("error", "interrupted", message)


def _owed_since(job: AnyRow, beat_started_at: datetime) -> datetime | None:
    """Since when a beat should have acted. A job may skip the ticks that fell due while none was up."""
    coming = tick_after(job, max(job.last_tick or beat_started_at, beat_started_at))
    if coming and job.last_tick is None:  # a beat sets that as soon as it has the job
        changed_at: datetime = job.timetable_at or beat_started_at
        return max(changed_at, beat_started_at)
    return coming


def _waiting(backlog: Backlog, noun: str) -> str:
    due = several(backlog.waiting, noun, at_least=backlog.capped)
    return f"{due} due, the oldest for {span(backlog.oldest_wait or 0)}"


def _trouble(what: str, reports: list[tuple[float, str, AnyRow]]) -> Problem:
    seconds, error, process = max(reports, key=lambda report: report[0])
    others = f" and {len(reports) - 1} more" if reports[1:] else ""
    role = "pool process" if process.role == "child" else process.role
    where, length, why = f"in the {role} {process.pid} on {process.host}{others}", span(seconds), one_line(error)
    if what == "broker":
        return Problem("error", "broker", f"The broker has been out of reach for {length}, {where}: {why}")
    if what.startswith(_TIME_LIMIT):
        handler = what.removeprefix(_TIME_LIMIT)
        return Problem("error", "time-limit", f"A call of the {handler} is {length} past its time limit, {where}.")
    if what.startswith(_CLAIMS):
        handler = what.removeprefix(_CLAIMS)
        return Problem("error", "claims", f"Claiming the work of the {handler} has failed for {length}, {where}: {why}")
    return Problem("error", "background", f"The {what} has kept failing for {length}, {where}: {why}")
