"""Keeps a handler's calls running side by side, on threads or on the event loop: claims for them, and records them."""

import threading
import time
from collections import deque

from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.calls import Calls
from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.recorder import GATHER_ENDINGS, Recorder
from celerybus.engine.executor.sizing import LARGEST_SLICE, SLICE_SECONDS
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.sync_runner import TASK_SECONDS
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model.priorities import LEVELS, Priority
from celerybus.store.loading import CLAIM_BYTES
from celerybus.store.wake_ups import Lane, WakeUp

_QUICK_CALL = 0.005  # seconds
_TIME_TO_TELL = 0.02  # seconds until it is known whether the calls are quick


class ConcurrentRunner:
    """A wake-up starts it, and it goes on in the background, so that calls which wait hold no Celery process."""

    def __init__(
        self,
        calls: Calls,
        claimer: Claimer,
        recorder: Recorder,
        host: ProcessHost,
        sender: WakeUpSender,
        preemption: PreemptionFlags,
        quarantine: Quarantine,
    ) -> None:
        self.calls, self._claimer, self._recorder, self._host = calls, claimer, recorder, host
        self._sender, self._preemption, self._quarantine = sender, preemption, quarantine
        self._handler = claimer.handler
        self._levels: set[int] = set()  # at which more may be due
        self._passed_on: deque[WakeUp] = deque(maxlen=2 * len(LEVELS))
        self._claiming = threading.Lock()
        self._gave_way_at = 0.0
        self.idle = threading.Event()
        self.idle.set()
        self.background = BackgroundLoop(f"runner of {self._handler}", self._step)
        calls.on_end, calls.record = self.background.poke, self._record_now
        self.background.start()

    def wake(self, wake_up: WakeUp) -> None:
        was_idle, level = self.idle.is_set(), wake_up.lane.level
        with self._claiming:
            self.idle.clear()
            self._levels.add(level)
            self.background.poke()
            claimed = self._claim(level, wake_up) if self._wants_more(level) else None
            if claimed is None:
                self._leave_to_others(wake_up)
        # Keep this task open while a suspect runs, so that Celery sends the process nothing else.
        while claimed and claimed.is_quarantined and self._quarantine.holds_others_off:
            time.sleep(GATHER_ENDINGS)
        if was_idle and self._levels:
            self._let_quick_calls_go_first()

    def _leave_to_others(self, wake_up: WakeUp) -> None:
        """Another process may have room. A wake-up that comes back has found none."""
        if wake_up in self._passed_on:
            self._claimer.decline(wake_up)
        else:
            self._passed_on.append(wake_up)
            self._sender.publish([wake_up])

    def _let_quick_calls_go_first(self) -> None:
        """Calls that hardly wait need the processor, so less urgent work does not begin beside them at once."""
        if not self.idle.wait(_TIME_TO_TELL) and (self._claimer.sizer.seconds_each or _QUICK_CALL) < _QUICK_CALL:
            self.idle.wait(TASK_SECONDS - _TIME_TO_TELL)

    def _ahead(self) -> int:
        """What will start within a slice's time is claimed ahead, so that no call waits for a claim."""
        seconds, flow = self._claimer.sizer.seconds_each, self._handler.flow
        if not seconds or flow.exclusive or flow.batch_size:
            return 0
        return min(int(self.calls.limit * SLICE_SECONDS / seconds), LARGEST_SLICE)

    def _capacity(self, level: int) -> int:
        """How many more deliveries to claim at this level."""
        slices = self.calls.slices
        held = sum(each.bytes * (len(each.waiting) + len(each.running)) / each.size for each in slices if each.bytes)
        if held > 2 * CLAIM_BYTES:
            return 0
        before = sum(len(each.running) + len(each.waiting) * (each.lane.level <= level) for each in slices)
        return self.calls.limit + self._ahead() - before

    def _wants_more(self, level: int) -> bool:
        return self._capacity(level) > self._ahead() // 2  # or each few calls would cost a claim

    def _claim(self, level: int, answering: WakeUp | None = None) -> Slice:
        size = max(1, min(self._capacity(level), LARGEST_SLICE))
        claimed = self._claimer.claim(level, time.monotonic(), answering=answering, size=size)
        if not claimed.more:
            self._levels -= {other for other in self._levels if other <= level}
        self.calls.slices = sorted([*self.calls.slices, claimed], key=lambda each: each.lane.level)
        self.calls.start_what_fits()
        return claimed

    def _step(self) -> float | None:
        runs_low = self._levels and self._ahead() and self._wants_more(Priority.LOWEST)
        if self.calls.running and not runs_low and not self._handler.records_each:
            time.sleep(GATHER_ENDINGS)
        with self._claiming:
            self._record()
            if self._levels and self._should_give_way():
                lanes, self._levels = [Lane(self._handler.id, level) for level in self._levels], set()
                self._sender.now(lanes)
            if self._levels and self._wants_more(max(self._levels)):
                self._claim(max(self._levels))
                return 0
            if self.calls.slices:
                if not self.calls.running:  # a quarantine may have held them back
                    self.calls.start_what_fits()
                return TASK_SECONDS
            self.idle.set()
            return None

    def _record_now(self) -> None:
        with self._claiming:
            self._record()

    def _record(self) -> None:
        slices, stopping = self.calls.slices, self._host.stopping
        spent = [each for each in slices if each.is_spent]
        changed = [each for each in slices if each.ended or each.returned or stopping or each in spent]
        has_freed = {each for each in changed if each.ended} if self._handler.flow.exclusive else ()
        self.calls.slices = [each for each in slices if each not in spent]
        try:
            self._recorder.record(*changed, giving_back=stopping)
        finally:
            for each in spent:
                self._recorder.forget(each)
        for each in slices:
            if each in spent:
                each.note_pace()
            elif each in changed:
                self._claimer.sizer.note_times(each.calls, each.busy)
            if each.more or each in has_freed:
                self._levels.add(each.lane.level)
                each.more = False

    def _should_give_way(self) -> bool:
        """After urgent work is announced, the next claim waits for a wake-up, which queues behind that work.

        Threads that wait are in nobody's way, and would stand idle for as long as the pool is busy.
        """
        overtaken_at = self._preemption.overtaken_at[LEVELS.index(min(self._levels))]
        announced, self._gave_way_at = overtaken_at > self._gave_way_at, time.monotonic()
        if announced:
            self._claimer.look_from_the_start()
        waits = not self._handler.is_async and (self._claimer.sizer.seconds_each or _QUICK_CALL) >= _QUICK_CALL
        return (announced and not waits) or self._host.stopping
