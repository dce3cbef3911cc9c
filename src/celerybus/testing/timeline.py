"""Moves the database's clock on, and stops at each moment at which something falls due."""

import math
from datetime import datetime, timedelta

from celerybus.schedules.emitter import ScheduleEmitter
from celerybus.schedules.job import Job
from celerybus.schedules.ticker import Ticker
from celerybus.store import deliveries, for_tests, schedules, ticks
from celerybus.store.sql import clock
from celerybus.testing.worker import PAST, Worker, skip_ahead


class Timeline:
    def __init__(self, worker: Worker, length: float, *, ticking: bool) -> None:
        self._worker, self._database = worker, worker.database
        self._last_offset = clock.offset + length
        self._jobs = {job.id: job for job in worker.runtime.handlers if ticking and isinstance(job, Job)}
        self._ticker = Ticker(worker.runtime.database, worker.runtime.handlers, worker.runtime.wake_up_sender)
        self._emitter = ScheduleEmitter(self._database, worker.runtime.wake_up_sender) if ticking else None
        with self._database.transaction() as connection:
            start = for_tests.now(connection)
            for job_id in self._jobs:  # ticks belong to the time that is advanced, not to the time that the test took
                ticks.advance(connection, job_id, start, 0)
            if ticking:
                schedules.pass_over_missed(connection, start)
        self._last_tick = start + timedelta(seconds=length)

    def run(self) -> None:
        """A crash stops it early."""
        self._tick()  # as a beat that is up from the start, so that no tick counts as missed
        while self._worker.drain():
            due_in, tick_in = self._waits()
            left = self._last_offset - clock.offset
            wait = min(due_in if due_in <= max(left, 0) else math.inf, tick_in)
            if wait == math.inf:
                clock.offset = max(clock.offset, self._last_offset)
                return
            skip_ahead(self._database, wait)
            self._last_offset += PAST
            if wait == tick_in:
                self._tick()

    def _tick(self) -> None:
        if self._jobs:
            self._ticker.tick()
        if self._emitter:
            self._emitter.tick()

    def _waits(self) -> tuple[float, float]:
        """The seconds until the next delay ends, and until the next tick."""
        with self._database.transaction(writes=False) as connection:
            due_in = deliveries.survey(connection).next_due_in
            standings = ticks.standing(connection, self._jobs)
            now, schedule_due_at = schedules.first_due(connection)
        delays = [*self._worker.held_back.values(), math.inf if due_in is None else due_in]
        ticks_in = [self._until_tick(self._jobs[job_id], *standing) for job_id, *standing in standings]
        if self._emitter and schedule_due_at is not None and schedule_due_at <= self._last_tick:
            ticks_in.append((schedule_due_at - now).total_seconds())
        return min(delays), min(ticks_in, default=math.inf)

    def _until_tick(self, job: Job, last_tick: datetime, made: int, now: datetime) -> float:
        tick = job.timetable.after(last_tick)
        is_over = tick > self._last_tick or (job.max_runs is not None and made >= job.max_runs)
        return math.inf if is_over else (tick - now).total_seconds()
