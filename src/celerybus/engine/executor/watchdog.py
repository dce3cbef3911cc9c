"""Watches a process's slices: interrupts a call at its time limit, and has a slow slice share out what it has left."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from celerybus.engine import troubles, verdicts
from celerybus.engine.activity import GRACE, Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import BackgroundLoop, log
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.recorder import Recorder
from celerybus.engine.executor.slice import Slice
from celerybus.model.outcomes import TimeLimitExceeded

SLOW_SLICE = 0.15

_PERIOD = 0.05
_DEAF_TO_CANCEL = 0.5
_THREAD_GRACE = GRACE / 2  # a call on a thread is given up before the supervisor would kill the calls beside it
_STUCK_FOR_GOOD = 10.0  # seconds from then until its process makes way for a fresh one
_STALLED = 1.0  # between two looks: something kept the GIL
_SIGNAL = signal.SIGVTALRM  # applications use SIGALRM, and Celery the user signals


def _raise_in(thread: int) -> None:
    """Takes effect when that thread next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(TimeLimitExceeded))


def _note_stuck(attempt: Attempt, since: float) -> None:
    troubles.note(f"time limit of {attempt.handler}", "a call does not stop", since=since, lasts=_STALLED)


class Watchdog:
    """It has two threads, because giving back waits for the database, whose lock a hung handler may be holding."""

    def __init__(
        self, slices: OpenSlices, recorder: Recorder, host: ProcessHost, activity: Activity, *, is_replaceable: bool
    ) -> None:
        """In a replaceable process, a call that does not stop is left to the supervisor, which kills the process."""
        self._slices, self._recorder, self._host, self._activity = slices, recorder, host, activity
        self._is_replaceable = is_replaceable
        self._last_claim = 0.0
        self._looked_at = time.perf_counter()
        self._had_sync_work = False  # since the last look
        self._given_up: set[Attempt] = set()
        self._stuck: dict[Attempt, float] = {}  # calls on threads that were given up, and when
        self.on_given_up: Callable[[Slice, Attempt], None] = lambda of, stuck: None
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
        overdue = self._overdue()
        self._given_up.intersection_update(attempt for _, attempt in overdue)
        for each, attempt in overdue:
            late = time.perf_counter() - attempt.deadline
            if not attempt.timed_out:
                self._interrupt(each, attempt)
            elif late > (_THREAD_GRACE if attempt.thread else GRACE):
                _note_stuck(attempt, time.monotonic() - late)
                if attempt not in self._given_up and (attempt.thread or not self._is_replaceable):
                    self._given_up.add(attempt)
                    threading.Thread(target=self._give_up, args=[each, attempt], daemon=True).start()
            elif attempt.task is not None and late > _DEAF_TO_CANCEL:
                self._unblock_loop(attempt)
        self._look_at_stuck_threads()
        if any(time.monotonic() - each.claimed_at > SLOW_SLICE for each in self._slices):
            self._sharer.poke()
        return _PERIOD if self._slices or self._stuck or time.monotonic() - self._last_claim < 2 else None

    def _look_at_stuck_threads(self) -> None:
        """A thread cannot be killed. Its process can end, once its other calls have."""
        for attempt, since in self._stuck.copy().items():
            if attempt.duration:  # it has ended after all
                del self._stuck[attempt]
                continue
            _note_stuck(attempt, since)
            if self._is_replaceable and time.monotonic() - since > _STUCK_FOR_GOOD and not self._host.stopping:
                log.error("A call of the %s does not stop, so this process makes way for a new one.", attempt.handler)
                self._host.told_to_stop = True
                os.kill(os.getpid(), signal.SIGTERM)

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

    def _give_up(self, of: Slice, hung: Attempt) -> None:
        """Record the time limit without waiting for the handler, which also stops it from ever committing."""
        if transaction := hung.transaction:
            transaction.cut()
        for each in hung.batch or [hung]:
            ending = each.again()
            ending.timed_out, ending.retry, ending.doubtful = True, hung.retry, hung.is_in_started_step
            ending.duration = time.perf_counter() - hung.started
            verdicts.judge(ending, TimeLimitExceeded())
            of.ended.append(ending)
        if hung.thread:
            self._abandon_thread(of, hung)
        self._recorder.record(of, giving_back=True)

    def _abandon_thread(self, of: Slice, hung: Attempt) -> None:
        display, hung.display = hung.display, None
        if display is not None and not hung.duration:
            display.clear()
        self._stuck[hung] = time.monotonic()
        of.running.discard(hung)
        self.on_given_up(of, hung)
