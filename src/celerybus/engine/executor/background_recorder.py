"""Records the ends of calls on a thread of its own, so that the next call need not wait for that."""

import threading
import time
from collections import deque

from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.recorder import GATHER_ENDINGS, Recorder
from celerybus.engine.executor.sizing import LARGEST_SLICE
from celerybus.engine.executor.slice import Slice
from celerybus.engine.reporting import Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.store.database import Database

# Slow calls share a commit too: an ending waits for about two more, up to this many seconds.
_LONGEST_GATHERING = 0.05
_BEHIND = 2 * _LONGEST_GATHERING


class BackgroundRecorder(Recorder):
    """For all the slices that make their calls one by one, in one commit. A concurrent runner records its own."""

    def __init__(
        self, database: Database, process_id: int, slices: OpenSlices, sender: WakeUpSender, reporter: Reporter
    ) -> None:
        super().__init__(database, process_id, slices, sender, reporter)
        self._closing: deque[tuple[Slice, float]] = deque()  # each with the time at which it was handed over
        self._latest_duration = 0.0
        self.connection_lock = threading.Lock()  # other background work takes it too, so that all share one connection
        self.background = BackgroundLoop("recorder", self._step)

    def record_soon(self, duration: float) -> None:
        self._latest_duration = duration
        self.background.poke()

    def close_soon(self, done: Slice) -> None:
        """Closes it here and now if the next claim or wake-up depends on that, or if the thread is behind."""
        is_simple = done.size and not done.handler.flow.exclusive and not done.is_quarantined
        left_over = done.waiting or done.returned or done.is_due_again or (done.wakes_the_rest and done.more)
        # Urgent work need not wait for that, if the claim has left a wake-up for the rest of the lane.
        is_overtaken = done.more and done.must_give_way() and not done.host.stopping
        if is_simple and (is_overtaken or not left_over) and not self._is_behind():
            done.note_pace()
            done.return_waiting()
            self.hand_over(done)
        else:
            self.close(done)

    def hand_over(self, done: Slice) -> None:
        """For a slice with nothing left to run. This never waits."""
        self._closing.append((done, time.monotonic()))
        self.background.poke()

    def _is_behind(self) -> bool:
        closing = self._closing.copy()
        is_late = bool(closing) and time.monotonic() - closing[0][1] > _BEHIND
        return is_late or sum(each.unaccounted for each, _ in closing) >= LARGEST_SLICE

    def _step(self) -> None:
        time.sleep(min(max(GATHER_ENDINGS, 2.5 * self._latest_duration), _LONGEST_GATHERING))
        closing = [each for each, _ in self._closing.copy()]
        try:
            with self.connection_lock:
                self.record(*{*closing, *(each for each in self._slices if each.ended and each.thread is not None)})
        finally:
            for each in closing:
                self.forget(each)
                self._closing.popleft()

    @property
    def has_slices(self) -> bool:
        return bool(self._closing)
