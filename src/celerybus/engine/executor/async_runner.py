"""Keeps an async handler's deliveries running side by side on the event loop."""

import threading
import time

from celerybus.engine.attempt import Attempt
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.recorder import Recorder
from celerybus.engine.executor.sizing import LARGEST_SLICE, SLICE_SECONDS
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.sync_runner import TASK_SECONDS
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model.priorities import LEVELS
from celerybus.store.loading import CLAIM_BYTES
from celerybus.store.sqlalchemy_internals import greenlet_spawn
from celerybus.store.wake_ups import Lane, WakeUp

CALLS_AT_ONCE = 100
BATCHES_AT_ONCE = 2

_GATHER_ENDINGS = 0.005


class AsyncRunner:
    """A wake-up starts it, and it goes on in the background, so that waiting for I/O holds no Celery process."""

    def __init__(
        self,
        claimer: Claimer,
        recorder: Recorder,
        host: ProcessHost,
        sender: WakeUpSender,
        preemption: PreemptionFlags,
        quarantine: Quarantine,
    ) -> None:
        self._claimer, self._recorder, self._host = claimer, recorder, host
        self._sender, self._preemption, self._quarantine = sender, preemption, quarantine
        self._handler = claimer.handler
        flow = self._handler.flow
        self._limit = flow.concurrency or (BATCHES_AT_ONCE if flow.batch_size else CALLS_AT_ONCE)
        self._slices: list[Slice] = []
        self._levels: set[int] = set()  # at which more may be due
        self._calls: set[Attempt] = set()
        self._claiming = threading.Lock()
        self._gave_way_at = 0.0
        self.idle = threading.Event()
        self.idle.set()
        self.background = BackgroundLoop(f"runner of {self._handler}", self._step).start()

    def wake(self, wake_up: WakeUp) -> None:
        was_idle = self.idle.is_set()
        with self._claiming:
            self.idle.clear()
            self._levels.add(wake_up.lane.level)
            self.background.poke()
            claimed = self._claim(wake_up.lane.level, wake_up) if self._capacity() > 0 else None
            if claimed is None:
                self._claimer.decline(wake_up)
        # Celery gives a process no other task while this one lasts.
        while claimed and claimed.is_quarantined and self._quarantine.holds_others_off:
            time.sleep(_GATHER_ENDINGS)
        if was_idle:  # lets what is quick finish before less urgent work begins
            self.idle.wait(TASK_SECONDS)

    def _capacity(self) -> int:
        """How many more deliveries to claim."""
        wanted, flow = self._limit, self._handler.flow
        if (seconds := self._claimer.sizer.seconds_each) and not flow.exclusive and not flow.batch_size:
            # What will start within a slice's time is claimed ahead, so that no call waits for a claim.
            wanted += min(int(self._limit * SLICE_SECONDS / seconds), LARGEST_SLICE)
        unfinished = [(each, len(each.waiting) + len(each.running)) for each in self._slices]
        if sum(each.bytes * calls / each.size for each, calls in unfinished if each.bytes) > 2 * CLAIM_BYTES:
            return 0
        return wanted - sum(calls for _, calls in unfinished)

    def _claim(self, level: int, answering: WakeUp | None = None) -> Slice:
        size = min(self._capacity(), LARGEST_SLICE)
        claimed = self._claimer.claim(level, time.monotonic(), answering=answering, size=size)
        if not claimed.more:
            self._levels -= {other for other in self._levels if other <= level}
        self._slices = sorted([*self._slices, claimed], key=lambda each: each.lane.level)
        self._host.event_loop.call(self._start_what_fits)
        return claimed

    def _start_what_fits(self) -> None:
        """On the event loop."""
        for each in self._slices:
            while len(self._calls) < self._limit and not self._host.stopping and (attempt := each.start_next()):
                self._start(each, attempt)

    def _start(self, of: Slice, attempt: Attempt) -> None:
        def on_end() -> None:
            if not attempt.started:  # another handler cancelled every task on the loop
                of.return_unstarted(attempt)
            self._calls.discard(attempt)
            attempt.task = None
            self._start_what_fits()
            self.background.poke()

        self._calls.add(attempt)
        self._host.event_loop.start(attempt, greenlet_spawn(of.execute, attempt), on_end)

    def _step(self) -> float | None:
        if self._calls:
            time.sleep(_GATHER_ENDINGS)
        with self._claiming:
            for each in self._slices:
                self._record(each)
            if self._levels and self._should_give_way():
                lanes, self._levels = [Lane(self._handler.id, level) for level in self._levels], set()
                self._sender.now(lanes)
            if self._levels and self._capacity() > 0:
                self._claim(max(self._levels))
                return 0
            if self._slices:
                return TASK_SECONDS
            self.idle.set()
            return None

    def _record(self, each: Slice) -> None:
        ended, stopping = bool(each.ended), self._host.stopping
        if each.is_spent:
            self._slices = [other for other in self._slices if other is not each]
            self._recorder.close(each)
        elif ended or each.returned or stopping:
            self._recorder.record(each, giving_back=stopping)
            self._claimer.sizer.note_times(each.calls, each.busy)
        if each.more or (ended and self._handler.flow.exclusive):
            self._levels.add(each.lane.level)
            each.more = False

    def _should_give_way(self) -> bool:
        """After urgent work is announced, the next claim waits for a wake-up, which queues behind that work."""
        overtaken_at = self._preemption.overtaken_at[LEVELS.index(min(self._levels))]
        announced, self._gave_way_at = overtaken_at > self._gave_way_at, time.monotonic()
        return announced or self._host.stopping
