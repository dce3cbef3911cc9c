"""Runs a sync handler's deliveries, one after another, in the Celery task that its wake-up started."""

import time

from celerybus.engine.activity import Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.executor.background_recorder import BackgroundRecorder
from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.recorder import Recorder
from celerybus.engine.executor.slice import Slice, drain
from celerybus.engine.executor.wait_shares import WaitShares
from celerybus.engine.isolation import clean_contexts
from celerybus.engine.preemption import PreemptionFlags
from celerybus.model.outcomes import FINAL
from celerybus.store.wake_ups import WakeUp

TASK_SECONDS = 0.2  # then other handlers of the same level get the process


class SyncRunner:
    def __init__(
        self,
        claimer: Claimer,
        recorder: BackgroundRecorder,
        activity: Activity,
        preemption: PreemptionFlags,
        wait_shares: WaitShares,
    ) -> None:
        self._wait_shares = wait_shares
        self._claimer, self._recorder, self._activity, self._preemption = claimer, recorder, activity, preemption

    def wake(self, wake_up: WakeUp) -> None:
        """Run slices until the lane is empty, more urgent work waits, or the task has had its time."""
        began = time.monotonic()
        answering: WakeUp | None = wake_up
        while True:
            current = self._claimer.claim(wake_up.lane.level, began, answering=answering)
            answering = None
            current.display = self._activity.take_display()
            if current.is_quarantined:
                self._activity.note_suspect(current.claim.token)
            self._activity.count_held_tasks(+1)
            try:
                on_processor = time.thread_time()
                run_one_by_one(current, self._recorder)
                self._wait_shares.add(
                    current.lane.handler_id, current.calls, current.busy, time.thread_time() - on_processor
                )
                over = current.must_give_way() or current.host.stopping or time.monotonic() - began > TASK_SECONDS
                current.wakes_the_rest = over
            finally:
                self._activity.count_held_tasks(-1)
                self._activity.return_display(current.display)
                self._recorder.close_soon(current)
            if current.must_give_way():
                self._preemption.await_wake_ups()
            if over or not current.has_more:
                return


def run_one_by_one(current: Slice, recorder: Recorder) -> None:
    """Until more urgent work waits. The first delivery always runs."""
    is_async, records_each = current.handler.is_async, current.handler.records_each
    new_context, display = clean_contexts(), current.display
    for attempt in drain(current.waiting):
        if attempt.ahead is not None and not _is_over(attempt.ahead, current, recorder):
            current.returned.append(attempt)
            continue
        if is_async:  # its task has a context of its own
            current.execute(attempt, display)
        else:
            new_context().run(current.execute, attempt, display)
        if records_each:
            _record_now(current, recorder)
        elif not attempt.recorded:
            recorder.record_soon(attempt.duration)
        if current.must_give_way() and (attempt.batch is None or current.may_leave_batch):
            return


def _is_over(ahead: Attempt, current: Slice, recorder: Recorder) -> bool:
    """It is recorded first, or a crash could have it run again after the next of its key."""
    if ahead.started and not ahead.recorded:
        _record_now(current, recorder)
    return ahead.recorded and ahead.outcome in FINAL


def _record_now(current: Slice, recorder: Recorder) -> None:
    began = time.perf_counter()
    recorder.record(current)
    current.between_calls += time.perf_counter() - began
