"""Watches a process's slices: enforces time limits, and has a slow slice give back what it has not started."""

import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakSet

from celerybus.engine import troubles, verdicts
from celerybus.engine.activity import GRACE
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.slice import Slice
from celerybus.model.outcomes import TimeLimitExceeded

if TYPE_CHECKING:
    from celerybus.engine.executor.executor import Executor

SLOW_SLICE = 0.15

_PERIOD = 0.05
_DEAF_TO_CANCEL = 0.5
_STALLED = 1.0  # between two looks: something kept the GIL
_SIGNAL = signal.SIGVTALRM  # applications use SIGALRM, and Celery the user signals


def _raise_in(thread: int) -> None:
    """Takes effect when that thread next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(TimeLimitExceeded))


class Watchdog:
    """Two threads, because giving back waits for the database, whose lock a hung handler may be holding."""

    def __init__(self, executor: "Executor") -> None:
        self._executor = executor
        self.slices: set[Slice] = set()
        self._last_watched = 0.0
        self._looked_at = time.perf_counter()
        self._had_sync_work = False  # since the last look
        self._given_up: set[Attempt] = set()
        self._unblocked: WeakSet[Attempt] = WeakSet()
        self._timer = BackgroundLoop("watchdog", self._look).start()
        self._clerk = BackgroundLoop("watchdog's clerk", self._tidy).start()

    def watch(self, claimed: Slice) -> None:
        self.slices.add(claimed)
        resting, self._last_watched = time.monotonic() - self._last_watched > 1, time.monotonic()
        self._had_sync_work |= not claimed.handler.is_async
        if resting:
            self._timer.poke()

    def stop(self) -> None:
        self._timer.stop()
        self._clerk.stop()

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

    def _overdue(self) -> list[Attempt]:
        moment = time.perf_counter()
        return [attempt for each in self.slices.copy() for attempt in each.running.copy() if attempt.deadline < moment]

    def _on_signal(self, *_: object) -> None:
        for attempt in self._overdue():
            if attempt.task is None and attempt.slice.thread == threading.get_ident():
                attempt.timed_out = True
                raise TimeLimitExceeded

    def _look(self) -> float | None:
        self._make_up_for_blocking()
        self._executor.activity.note_responsive()
        overdue = self._overdue()
        self._given_up.intersection_update(overdue)
        for attempt in overdue:
            if not attempt.timed_out:
                self._interrupt(attempt)
            elif (late := time.perf_counter() - attempt.deadline) > GRACE:
                what = f"time limit of {attempt.slice.handler}"
                troubles.note(what, "a call does not stop", since=time.monotonic() - late, lasts=_STALLED)
                if attempt not in self._given_up and not self._executor.is_replaceable:  # else the supervisor acts
                    self._given_up.add(attempt)
                    threading.Thread(target=self._give_up, args=[attempt], daemon=True).start()
            elif attempt.task is not None and time.perf_counter() > attempt.deadline + _DEAF_TO_CANCEL:
                self._unblock_loop(attempt)
        if any(time.monotonic() - each.claimed_at > SLOW_SLICE for each in self.slices.copy()):
            self._clerk.poke()
        return _PERIOD if self.slices or time.monotonic() - self._last_watched < 2 else None

    def _make_up_for_blocking(self) -> None:
        """An async call is not charged for time in which other code kept it from running."""
        moment, since, slices = time.perf_counter(), self._looked_at, self.slices.copy()
        was_stalled = moment - since > _STALLED and self._had_sync_work
        self._looked_at, self._had_sync_work = moment, any(not each.handler.is_async for each in slices)
        if (loop := self._executor.started_loop) is None:
            return
        blocker = loop.blocker(since)
        if blocker is not None or was_stalled:
            for attempt in [attempt for each in slices for attempt in each.running.copy()]:
                if attempt.task is not None and attempt is not blocker:
                    attempt.deadline += moment - max(since, attempt.started)
        loop.show_first_due()

    def _interrupt(self, attempt: Attempt) -> None:
        attempt.timed_out = True
        if (unit := attempt.unit) and unit.connection:
            threading.Thread(target=unit.connection.cancel_statement, daemon=True).start()
        if (task := attempt.task) is not None:
            self._executor.loop.call(lambda: attempt.deadline < time.perf_counter() and task.cancel())
        elif attempt.slice.thread == threading.main_thread().ident:
            signal.pthread_kill(attempt.slice.thread, _SIGNAL)
        elif attempt.deadline < time.perf_counter():
            _raise_in(attempt.slice.thread)

    def _unblock_loop(self, attempt: Attempt) -> None:
        """An async handler that never awaits cannot be cancelled, and holds up all the others."""
        if attempt not in self._unblocked and (thread := self._executor.loop.thread_running(attempt)):
            self._unblocked.add(attempt)
            _raise_in(thread)

    def _tidy(self) -> None:
        for each in self.slices.copy():
            if time.monotonic() - each.claimed_at > SLOW_SLICE and each.size and (each.waiting or each.ended):
                each.wakes_the_rest = True
                each.record(giving_back=each.has_begun)

    def _give_up(self, hung: Attempt) -> None:
        """Record the time limit in the handler's place, which also stops it from ever committing."""
        if (unit := hung.unit) and unit.connection:
            unit.connection.cut()
        for each in hung.batch or [hung]:
            ending = each.again()
            ending.timed_out, ending.retry, ending.doubtful = True, hung.retry, hung.is_in_announced_step
            ending.duration = time.perf_counter() - hung.started
            verdicts.judge(ending, TimeLimitExceeded())
            hung.slice.ended.append(ending)
        hung.slice.record(giving_back=True)
