"""Watches a process's slices: interrupts a call at its time limit, and has a slow slice share out what it has left."""

import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from celerybus.engine.activity import Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.recorder import Recorder
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.stuck_calls import StuckCalls
from celerybus.model.outcomes import TimeLimitExceeded

SLOW_SLICE = 0.15

_PERIOD = 0.05
_DEAF_TO_CANCEL = 0.5
_STALLED = 1.0  # between two looks: something kept the GIL
_SIGNAL = signal.SIGVTALRM  # applications use SIGALRM, and Celery the user signals


def _raise_in(thread: int) -> None:
    """Takes effect when that thread next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(TimeLimitExceeded))


class Watchdog:
    """It has two threads, because giving back waits for the database, whose lock a hung handler may be holding."""

    def __init__(
        self, slices: OpenSlices, recorder: Recorder, host: ProcessHost, activity: Activity, stuck: StuckCalls
    ) -> None:
        self._slices, self._recorder, self._host, self._activity = slices, recorder, host, activity
        self._stuck = stuck
        self._last_claim = 0.0
        self._looked_at = time.perf_counter()
        self._had_sync_work = False  # since the last look
        self._unblocked: WeakSet[Attempt] = WeakSet()
        self._excused: WeakSet[Attempt] = WeakSet()
        self._timer = BackgroundLoop("watchdog", self._look)
        self._sharer = BackgroundLoop("sharing of slow slices", self._share_out_slow_slices)
        slices.on_added = self._on_claim

    def start(self) -> None:
        self._timer.start()
        self._sharer.start()

    def stop(self) -> None:
        self._timer.stop()
        self._sharer.stop()

    def _on_claim(self, claiming: Slice) -> None:
        resting, self._last_claim = time.monotonic() - self._last_claim > 1, time.monotonic()
        self._had_sync_work |= not claiming.handler.is_async
        if resting:
            self._timer.poke()

    @contextmanager
    def minding_this_thread(self) -> Iterator[None]:
        """Only the main thread can be interrupted in a system call, or while it keeps the GIL to itself."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(_SIGNAL, self._on_signal)
        signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _overdue(self) -> list[tuple[Slice, Attempt]]:
        moment = time.perf_counter()
        return [(each, attempt) for each, attempt in self._slices.running() if attempt.deadline < moment]

    def _on_signal(self, *_: object) -> None:
        for each, attempt in self._overdue():
            if each.thread == threading.get_ident():
                attempt.timed_out = True
                raise TimeLimitExceeded

    def _look(self) -> float | None:
        self._make_up_for_blocking()
        self._activity.note_responsive()
        for each, attempt in self._overdue():
            late = time.perf_counter() - attempt.deadline
            if not attempt.timed_out:
                self._interrupt(each, attempt)
            elif not self._stuck.has(each, attempt, late) and attempt.task is not None and late > _DEAF_TO_CANCEL:
                self._unblock_loop(attempt)
        self._stuck.look()
        if any(time.monotonic() - each.claimed_at > SLOW_SLICE for each in self._slices):
            self._sharer.poke()
        return _PERIOD if self._slices or self._stuck or time.monotonic() - self._last_claim < 2 else None

    def _make_up_for_blocking(self) -> None:
        """An async call is not charged for time in which other code kept it from running."""
        moment, since = time.perf_counter(), self._looked_at
        had_company = self._activity.has_run_other_tasks() or self._had_sync_work
        was_stalled = moment - since > _STALLED and had_company
        self._looked_at, self._had_sync_work = moment, any(not each.handler.is_async for each in self._slices)
        if (loop := self._host.started_loop) is None:
            return
        blocker = loop.blocker(since)
        if was_stalled and blocker is not None and blocker not in self._excused:
            self._excused.add(blocker)  # it may itself have been waiting for the GIL; that is believed once
            blocker = None
        if blocker is not None or was_stalled:
            for _, attempt in self._slices.running():
                if attempt.task is not None and attempt is not blocker:
                    attempt.deadline += moment - max(since, attempt.started)
        loop.show_first_due()

    def _interrupt(self, of: Slice, attempt: Attempt) -> None:
        attempt.timed_out = True
        if transaction := attempt.transaction:
            threading.Thread(target=transaction.cancel_statement, daemon=True).start()
        if (task := attempt.task) is not None:
            self._host.event_loop.call(lambda: attempt.deadline < time.perf_counter() and task.cancel())
        elif (thread := attempt.thread or of.thread) is None:
            return  # it has just ended on the event loop
        elif thread == threading.main_thread().ident:
            signal.pthread_kill(thread, _SIGNAL)
        elif attempt.deadline < time.perf_counter():
            _raise_in(thread)

    def _unblock_loop(self, attempt: Attempt) -> None:
        """An async handler that never awaits cannot be cancelled, and holds up all the others."""
        if attempt not in self._unblocked and (thread := self._host.event_loop.thread_running(attempt)):
            self._unblocked.add(attempt)
            _raise_in(thread)

    def _share_out_slow_slices(self) -> None:
        for each in self._slices:
            if time.monotonic() - each.claimed_at > SLOW_SLICE and each.size and (each.waiting or each.ended):
                each.wakes_the_rest = True
                self._recorder.record(each, giving_back=each.may_give_back)
