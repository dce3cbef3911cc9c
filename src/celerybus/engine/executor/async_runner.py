"""Keeps an async handler's deliveries running side by side on the event loop."""

import threading
import time
from typing import TYPE_CHECKING

from sqlalchemy.util import greenlet_spawn

from celerybus.engine.attempt import Attempt
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.claimer import LARGEST_SLICE, SLICE_SECONDS
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.sync_runner import TURN_SECONDS
from celerybus.engine.handler import Handler
from celerybus.model.priorities import LEVELS
from celerybus.store.loading import CLAIM_BYTES
from celerybus.store.wake_ups import Lane, WakeUp

if TYPE_CHECKING:
    from celerybus.engine.executor.executor import Executor

CALLS_AT_ONCE = 100
BATCHES_AT_ONCE = 2

_GATHER_ENDINGS = 0.005


class AsyncRunner:
    """A wake-up starts it, and it goes on in the background: waiting for I/O holds no Celery process."""

    def __init__(self, executor: "Executor", handler: Handler) -> None:
        self._executor, self._handler = executor, handler
        self._claimer = executor.claimer(handler)
        flow = handler.flow
        self._limit = flow.concurrency or (BATCHES_AT_ONCE if flow.batch_size else CALLS_AT_ONCE)
        self._slices: list[Slice] = []
        self._levels: set[int] = set()  # at which more may be due
        self._calls: set[Attempt] = set()
        self._claiming = threading.Lock()
        self._gave_way_at = 0.0
        self.idle = threading.Event()
        self.idle.set()
        self.background = BackgroundLoop(f"pump of {handler}", self._step).start()

    def wake(self, wake_up: WakeUp) -> None:
        was_idle = self.idle.is_set()
        with self._claiming:
            self.idle.clear()
            self._levels.add(wake_up.lane.level)
            self.background.poke()
            claimed = self._claim(wake_up.lane.level, wake_up) if self._room() > 0 else None
            if claimed is None:
                self._executor.answer(wake_up)
        # Celery gives a process no other task while this one lasts.
        while claimed and claimed.holds_suspect and self._executor.quarantine.holds_others_off:
            time.sleep(_GATHER_ENDINGS)
        if was_idle:  # lets what is quick finish before less urgent work begins
            self.idle.wait(TURN_SECONDS)

    def _room(self) -> int:
        wanted = self._limit
        if (
            (each := self._claimer.seconds_each)
            and not self._handler.flow.exclusive
            and not self._handler.flow.batch_size
        ):
            # What will start within a slice's time is claimed ahead, so that no place stands empty.
            wanted += min(int(self._limit * SLICE_SECONDS / each), LARGEST_SLICE)
        unfinished = [(each, len(each.waiting) + len(each.running)) for each in self._slices]
        if sum(each.bytes * calls / each.size for each, calls in unfinished if each.bytes) > 2 * CLAIM_BYTES:
            return 0
        return wanted - sum(calls for _, calls in unfinished)

    def _claim(self, level: int, answering: WakeUp | None = None) -> Slice:
        size = min(self._room(), LARGEST_SLICE)
        claimed = self._claimer.claim(level, time.monotonic(), answering=answering, size=size)
        if not claimed.more:
            self._levels -= {other for other in self._levels if other <= level}
        self._slices = sorted([*self._slices, claimed], key=lambda each: each.lane.level)
        self._executor.loop.call(self._start_what_fits)
        return claimed

    def _start_what_fits(self) -> None:
        """On the event loop."""
        for each in self._slices:
            while len(self._calls) < self._limit and not self._executor.stopping and (attempt := each.start_next()):
                self._calls.add(attempt)
                self._executor.loop.start(attempt, greenlet_spawn(each.execute, attempt), self._on_end)

    def _on_end(self, attempt: Attempt) -> None:
        if not attempt.started:  # another handler cancelled every task on the loop
            attempt.slice.return_unstarted(attempt)
        self._calls.discard(attempt)
        attempt.task = None
        self._start_what_fits()
        self.background.poke()

    def _step(self) -> float | None:
        if self._calls:
            time.sleep(_GATHER_ENDINGS)
        with self._claiming:
            for each in self._slices:
                self._record(each)
            if self._levels and self._should_give_way():
                lanes, self._levels = [Lane(self._handler.id, level) for level in self._levels], set()
                self._executor.wake_up_sender.now(lanes)
            if self._levels and self._room() > 0:
                self._claim(max(self._levels))
                return 0
            if self._slices:
                return TURN_SECONDS
            self.idle.set()
            return None

    def _record(self, each: Slice) -> None:
        ended = bool(each.ended)
        if each.is_spent:
            self._slices = [other for other in self._slices if other is not each]
            self._executor.close(each)
        elif ended or self._executor.stopping:
            each.record(giving_back=self._executor.stopping)
            self._claimer.learn(each)
        if each.more or (ended and self._handler.flow.exclusive):
            self._levels.add(each.lane.level)
            each.more = False

    def _should_give_way(self) -> bool:
        """After urgent work is announced, the next claim waits for a wake-up, which queues behind that work."""
        rung_at = self._executor.preemption.rung_at[LEVELS.index(min(self._levels))]
        announced, self._gave_way_at = rung_at > self._gave_way_at, time.monotonic()
        return announced or self._executor.stopping
