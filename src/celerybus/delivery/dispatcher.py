"""In a worker's main process: fans new events out, and wakes whatever is due."""

import time
from collections import Counter
from typing import TYPE_CHECKING

from celerybus.delivery.routine import Routine
from celerybus.priorities import Priority
from celerybus.store import deliveries, fan_out, wake_ups
from celerybus.store.bookmarks import START, Bookmark
from celerybus.store.wake_ups import Lane

if TYPE_CHECKING:
    from celerybus.delivery.runtime import Runtime

SWEEP_PERIOD = 0.25

# Younger than this, a wake-up may just be on its way into or out of the broker.
_OVERDUE_WAKE_UP = 1.0
_FIRST_BATCH = 250
_DELIVERIES_IN_A_BATCH = 6000
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 2.0


class Dispatcher:
    """Fan-out holds no place in the pool, so it goes on while every process is busy."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._database, self._waker = runtime, runtime.database, runtime.waker
        self._bookmark = Bookmark()
        self._announced = True
        self._backlog = False
        self._backlog_level = 0
        self._overtaken_at = -1.0
        self._batch = _FIRST_BATCH
        self._next_sweep = 0.0
        self.routine = Routine("dispatcher", self._step)

    def announce(self) -> None:
        """An emitter says that there are new events."""
        self._announced = True
        self.routine.poke()

    def _step(self) -> float:
        try:
            if self._announced or self._backlog:
                self.fan_out()
        finally:  # whatever is wrong with new events, retries must go on
            if time.monotonic() >= self._next_sweep:
                self.sweep()
        if self._backlog:
            return _SHORTEST_PAUSE if self._making_way else 0.0
        return max(0.0, self._next_sweep - time.monotonic())

    @property
    def _making_way(self) -> bool:
        """While urgent events keep coming, a backlog is fanned out in small batches with pauses between."""
        return time.monotonic() - self._overtaken_at < 1

    def fan_out(self) -> None:
        announced, self._announced = self._announced, False
        if announced and self._bookmark.position != START:  # what is more urgent lies before the bookmark
            self._fan_out_batch(START, self._bookmark.position[0] - 1)
        with self._bookmark.scan() as after:
            last = self._fan_out_batch(after, Priority.LOWEST)
        self._bookmark.position = last or START
        self._backlog = last is not None or after != START

    def _fan_out_batch(self, after: tuple[int, int], up_to: int) -> tuple[int, int] | None:
        with self._database.transaction() as connection:
            fanned = fan_out.next_batch(connection, after, up_to, self._batch)
            if fanned.lanes:  # early: slices take about as long to give way as the wake-ups take to get out
                self._runtime.bell.ring(min(lane.level for lane in fanned.lanes))
            reserved = wake_ups.reserve(connection, fanned.lanes)
        self._waker.publish(reserved)
        # An urgent event waits for the batch under way, so the more subscribers, the fewer events.
        fitting = _DELIVERIES_IN_A_BATCH // max(len(fanned.lanes), 3)
        level = min((lane.level for lane in fanned.lanes), default=Priority.LOWEST)
        if self._backlog and level < self._backlog_level:
            self._overtaken_at = time.monotonic()
        elif fanned.last:
            self._backlog_level = level
        if fanned.last:
            self._batch = max(fitting // 8 if self._making_way else fitting, 10)
        elif not self._backlog:
            self._batch, self._backlog_level = _FIRST_BATCH, 0
        return fanned.last

    def sweep(self) -> None:
        began = time.monotonic()
        survey, due, on_their_way = self._look()
        looking_took = time.monotonic() - began
        if survey.next_due_in is not None and survey.next_due_in <= 0:
            with self._database.transaction() as connection:
                deliveries.promote(connection)
            survey, due, on_their_way = self._look()
        self._backlog |= survey.events_wait
        self._waker.now(due - on_their_way.keys())
        self._replace_lost({lane: age for lane, age in on_their_way.items() if lane in due})

        # Looking gets slow where an open transaction keeps dead rows, and must not crowd out the work.
        pause = min(max(SWEEP_PERIOD, 20 * looking_took), _LONGEST_PAUSE)
        if survey.next_due_in is not None:
            pause = min(pause, max(survey.next_due_in, _SHORTEST_PAUSE, 5 * looking_took))
        self._next_sweep = time.monotonic() + pause

    def _look(self) -> tuple[deliveries.Survey, set[Lane], dict[Lane, float]]:
        with self._database.transaction(writes=False) as connection:
            survey = deliveries.survey(connection)
            if not survey.deliveries_wait:
                return survey, set(), {}
            known = [handler.id for handler in self._runtime.handlers]
            return survey, deliveries.due_lanes(connection, known), wake_ups.ages(connection)

    def _replace_lost(self, ages: dict[Lane, float]) -> None:
        """A wake-up may wait long in a starved queue. It is only lost if the queue is too short to hold it."""
        overdue = [lane for lane, age in ages.items() if age > _OVERDUE_WAKE_UP]
        expected = Counter(lane.level for lane in ages)
        short = set()
        for level in {lane.level for lane in overdue}:
            waiting = self._waker.publisher.waiting_at(level)
            if waiting is not None and waiting < expected[level]:
                short.add(level)
        if lost := [lane for lane in overdue if lane.level in short]:
            with self._database.transaction() as connection:
                fresh = wake_ups.replace(connection, lost)
            self._waker.publish(fresh)
