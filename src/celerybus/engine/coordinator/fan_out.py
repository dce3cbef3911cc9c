"""In a worker's main process: fans new events out. It runs outside the pool, so busy handlers never delay it."""

import time
from collections.abc import Iterable

from celerybus.engine.background import BackgroundLoop
from celerybus.engine.handler import Handler
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model.priorities import Priority
from celerybus.store import fan_out, wake_ups
from celerybus.store.cursors import START, Position, ScanCursor
from celerybus.store.database import Database

_FIRST_BATCH, _SMALLEST_BATCH, _LARGEST_BATCH = 100, 10, 2000
_BATCH_SECONDS = 0.2
_BATCH_SECONDS_AS_ONLY_WRITER = 0.025  # where all other writers must wait for it
_DELIVERING_EACH = 5e-6  # seconds
_MAKE_WAY_FOR, _MAKING_WAY_SECONDS = 1.0, 0.005


class FanOut:
    """Two threads, so that an urgent event never waits for a batch of the backlog.

    What they share are only hints: if both miss an event, the dispatcher announces it again.
    """

    def __init__(
        self, database: Database, sender: WakeUpSender, preemption: PreemptionFlags, handlers: Iterable[Handler] = ()
    ) -> None:
        self._partitioned = [handler for handler in handlers if handler.flow.partitioning]
        self._database, self._wake_up_sender, self._preemption = database, sender, preemption
        self._announced: set[int] = set()
        self._woke: dict[int, int] = {}  # for each level of events, the most urgent level that its latest ones woke
        self._cursor = ScanCursor()
        self._backlog_from: int | None = None  # the priority that the backlog has reached, while there is one
        self._size = _FIRST_BATCH
        self._batch_seconds = _BATCH_SECONDS_AS_ONLY_WRITER if self._database.has_one_writer else _BATCH_SECONDS
        self._overtaken_at = -_MAKE_WAY_FOR
        self.prompt = BackgroundLoop("fan-out", self._take_announced)
        self.backlog = BackgroundLoop("fan-out of the backlog", self._work_off_backlog)

    def announce(self, level: int) -> None:
        """There are new events, at this level or more urgent ones."""
        self._preemption.flag_urgent_early(self._woke.get(level, level))
        self._announced.add(level)
        self.prompt.poke()

    def _take_announced(self) -> None:
        levels = self._announced.copy()
        self._announced -= levels
        if not levels:
            return
        up_to, backlog_from = max(levels), self._backlog_from
        if backlog_from is not None and up_to >= backlog_from:
            up_to = backlog_from - 1
            self.backlog.poke()
        fanned = self._fan_out(START, up_to, _FIRST_BATCH)
        self._preemption.wake_ups_are_out()
        if up_to < Priority.LOWEST and len(levels) == 1:
            self._woke[max(levels)] = fanned.level
        if fanned.lanes and backlog_from is not None:
            self._overtaken_at = time.monotonic()
        if fanned.last:
            self._backlog_from = fanned.last[0]
            self._cursor.rewind()
            self.backlog.poke()

    def _work_off_backlog(self) -> float | None:
        began = time.monotonic()
        fanned = self._fan_out(self._cursor.begin(), Priority.LOWEST, self._size)
        useful = self._size * len(fanned.lanes) * _DELIVERING_EACH
        again = self._cursor.end(fanned.last, full=fanned.last is not None, expected=False, useful=useful)
        if fanned.last is None:
            self._backlog_from, self._size = None, _FIRST_BATCH
            return 0.0 if again else None
        self._backlog_from = fanned.last[0]
        return self._pace(time.monotonic() - began)

    def _pace(self, took: float) -> float:
        """Size the next batch, and return the pause before it. While urgent events keep coming, they get most time."""
        making_way = time.monotonic() - self._overtaken_at < _MAKE_WAY_FOR
        seconds = _MAKING_WAY_SECONDS if making_way else self._batch_seconds
        self._size = max(_SMALLEST_BATCH, min(int(self._size * seconds / took), 4 * self._size, _LARGEST_BATCH))
        return 3 * min(took, self._batch_seconds) if making_way else 0.0

    def _fan_out(self, after: Position, up_to: int, size: int) -> fan_out.Fanned:
        with self._database.contended(durable=False) as connection:  # what a crash undoes is done again
            flows = {handler.id: handler.flow for handler in self._partitioned}
            fanned = fan_out.next_batch(connection, after, up_to, size, flows)
            reserved = wake_ups.reserve(connection, fanned.lanes)
        self._wake_up_sender.publish(reserved)
        self._preemption.flag_urgent(fanned.level)  # also for a lane whose wake-up was already waiting
        return fanned
