"""What becomes of a call that goes on past its time limit, on a thread that Python cannot stop."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

from sqlalchemy import exc

from celerybus.engine import troubles, verdicts
from celerybus.engine.activity import GRACE, Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import log
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.recorder import Recorder
from celerybus.engine.executor.slice import Slice
from celerybus.model.outcomes import TimeLimitExceeded

_THREAD_GRACE = GRACE / 2  # ahead of the supervisor, which would kill the calls beside it too
# Seconds for which a call is stuck until its process makes way for a new one: if it is otherwise idle, and if not.
_WHEN_IDLE, _AT_THE_LATEST = 10.0, 60.0
_LEFT_TO_THE_SUPERVISOR = _AT_THE_LATEST + 10
_TROUBLE_LASTS = 1.0


class StuckCalls:
    def __init__(
        self, slices: OpenSlices, recorder: Recorder, host: ProcessHost, activity: Activity, *, is_replaceable: bool
    ) -> None:
        """In a replaceable process, a call that has no thread to itself is left to the supervisor, which kills it."""
        self._slices, self._recorder, self._host, self._activity = slices, recorder, host, activity
        self._is_replaceable = is_replaceable
        self._stuck: dict[Attempt, Slice] = {}
        self._being_given_up: WeakSet[Attempt] = WeakSet()
        self._is_making_way = False
        self.on_thread_lost: Callable[[Slice, Attempt], None] = lambda of, stuck: None

    def __bool__(self) -> bool:
        return bool(self._stuck)

    def has(self, of: Slice, overdue: Attempt, late: float) -> bool:
        """Whether a call that was interrupted so many seconds ago counts as stuck. It does from then on."""
        if overdue not in self._stuck and late > (_THREAD_GRACE if overdue.thread else GRACE):
            self._stuck[overdue] = of
            if overdue.thread and overdue.display:
                overdue.show_in(overdue.display, overdue.deadline + _LEFT_TO_THE_SUPERVISOR)
            if overdue.thread or not self._is_replaceable:
                threading.Thread(target=self._cut_off, args=[of, overdue], daemon=True).start()
        return overdue in self._stuck

    def look(self) -> None:
        for attempt, of in self._stuck.copy().items():
            if (late := time.perf_counter() - attempt.deadline) < 0:  # it has ended after all
                del self._stuck[attempt]
                continue
            since = time.monotonic() - late
            troubles.note(f"time limit of {attempt.handler}", "a call does not stop", since=since, lasts=_TROUBLE_LASTS)
            if attempt.thread and self._should_make_way(late):
                log.error("A call of the %s does not stop, so this process makes way for a new one.", attempt.handler)
                self._is_making_way = True
                threading.Thread(target=self._make_way, daemon=True).start()
            elif attempt.thread and not self._is_replaceable and late > _AT_THE_LATEST and attempt in of.running:
                self._give_up_later(of, attempt)

    def _give_up_later(self, of: Slice, stuck: Attempt) -> None:
        """Where no process can end, a key must not wait for ever."""
        if stuck not in self._being_given_up:
            self._being_given_up.add(stuck)
            threading.Thread(target=self._give_up, args=[of, stuck], daemon=True).start()

    def _cut_off(self, of: Slice, stuck: Attempt) -> None:
        stuck.is_cut_off = True
        if transaction := stuck.transaction:
            transaction.cut()
        self._host.thread_connections.release(stuck)
        # Under a key or a limit nothing may start in its place until it has returned, or its process has ended.
        if not (stuck.thread and of.handler.flow.exclusive):
            self._give_up(of, stuck)

    def _give_up(self, of: Slice, stuck: Attempt) -> None:
        """Record the time limit without waiting for the handler, which also stops it from ever committing."""
        for each in stuck.batch or [stuck]:
            ending = each.again()
            ending.timed_out, ending.retry, ending.doubtful = True, stuck.retry, stuck.is_in_started_step
            ending.duration = time.perf_counter() - stuck.started
            verdicts.judge(ending, TimeLimitExceeded())
            of.ended.append(ending)
        if stuck.thread:
            of.running.discard(stuck)
            self.on_thread_lost(of, stuck)
        self._recorder.record(of, giving_back=True)

    def _has_other_calls(self) -> bool:
        return any(attempt not in self._stuck for _, attempt in self._slices.running())

    def _should_make_way(self, late: float) -> bool:
        if not self._is_replaceable or self._is_making_way or self._activity.runs_other_tasks:
            return False
        return late > (_AT_THE_LATEST if self._has_other_calls() else _WHEN_IDLE)

    def _make_way(self) -> None:
        """Only the end of its process ends a thread. Calls that do not finish at once run again, at no cost."""
        self._host.told_to_stop, began = True, time.monotonic()
        while self._has_other_calls() and time.monotonic() - began < GRACE:
            time.sleep(0.01)
        try:
            with suppress(exc.SQLAlchemyError):
                self._recorder.record(*self._slices, giving_back=True)
                for stuck, of in self._stuck.copy().items():
                    if stuck in of.running:
                        self._give_up(of, stuck)
                self._recorder.reporter.store_sums()
        finally:
            os._exit(1)
