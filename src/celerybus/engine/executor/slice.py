"""A slice: the deliveries of one claim, as they go from waiting to running to ended."""

import math
import os
import threading
import time
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Protocol

from celerybus.engine import verdicts
from celerybus.engine.activity import CallDisplay
from celerybus.engine.attempt import Attempt, ClaimLost, GiveWay, Host, MoveToLoop
from celerybus.engine.executor.sizing import ClaimSizer
from celerybus.engine.executor.splitting import Batch, BatchSearch
from celerybus.engine.handler import Handler
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.successes import Successes
from celerybus.model import tracing
from celerybus.model.outcomes import Outcome, Skip
from celerybus.model.priorities import LEVELS
from celerybus.model.raised import is_a
from celerybus.store import settling, wake_ups
from celerybus.store.wake_ups import Lane

_DUE_AGAIN = frozenset({Outcome.RETRYING, Outcome.POSTPONED})
_FOR_THE_WHOLE_BATCH = frozenset({Outcome.POSTPONED, Outcome.INTERRUPTED})
_TIME_TO_CLOSE = 60.0
_TIME_TO_JUDGE = 10.0  # an error's own methods run while it is described


def drain(attempts: deque[Attempt]) -> Iterator[Attempt]:
    """Another thread may be taking from the same deque; each attempt goes to one of them."""
    try:
        while True:
            yield attempts.popleft()
    except IndexError:
        return


class AsyncSteps(Protocol):
    """Takes over a run that has come to an async step."""

    def make_room(self) -> bool: ...
    def take_over(self, of: "Slice", attempt: Attempt) -> bool: ...


@dataclass
class HandlerState:
    """What one slice of a handler leaves for the next in the same process."""

    sizer: ClaimSizer
    side_by_side: bool  # whether its calls run on threads or the event loop, and not one by one in a Celery task
    successes: Successes | None = None
    async_steps: AsyncSteps | None = None
    search: BatchSearch = field(default_factory=BatchSearch)
    freed_keys: deque[str] = field(default_factory=deque)  # to unblock once more; see `store.keys`


class Slice:
    def __init__(
        self,
        host: Host,
        handler: Handler,
        level: int,
        handler_state: HandlerState,
        preemption: PreemptionFlags,
        since: float,
    ) -> None:
        """It gives way to urgent work that is announced after the time `since`."""
        self.host, self.handler, self.handler_state = host, handler, handler_state
        self.lane = Lane(handler.id, level)
        self.claim = settling.Claim(handler.kind, handler.id, wake_ups.new_token())
        self.claimed_at = time.monotonic()
        self.thread = None if handler_state.side_by_side else threading.get_ident()  # that runs its calls one by one
        self.display: CallDisplay | None = None  # where the supervisor sees that thread's call
        self.subjects: list[int] = []
        self.size = 0
        self.bytes = 0  # of its large payloads
        self.spent_at: float | None = None  # when each delivery was counted against its partition's rate
        self.is_quarantined = False
        self.is_traced = tracing.is_on()

        self.waiting: deque[Attempt] = deque()  # of a batch, only its first
        self.running: set[Attempt] = set()
        self.ended: deque[Attempt] = deque()  # to be recorded
        self.returned: deque[Attempt] = deque()  # to be given back, at no cost
        self.part_size: int | None = None  # of their next batches, if they are the halves of one that failed
        self.moved: deque[Attempt] = deque()  # another slice of this process has taken these over
        self.superseded: deque[Attempt] = deque()  # another process has taken these over
        self.unaccounted = 0  # deliveries neither recorded nor given back
        self.calls, self.busy = 0, 0.0
        self.between_calls = 0.0  # seconds in which the next call waited for a commit

        self.more = False  # another claim would find work
        self.is_due_again = False  # it has a retry without a delay
        self.wakes_the_rest = False  # its process will not make that claim soon, so recording sends a wake-up
        self.recording = threading.Lock()
        self._starting = threading.Lock()
        self._preemption, self._level_index, self._since = preemption, LEVELS.index(level), since

    def fill(self, rows: Sequence[Any], work: Mapping[int, Any]) -> None:
        attempts = [Attempt(self, row, work.get(row.subject)) for row in rows]
        self.size = self.unaccounted = len(attempts)
        if self.handler.flow.keyed:
            _link_lines(attempts)
        if self.handler.flow.batch_size is None:
            self.waiting.extend(attempts)
        elif attempts:
            self._queue_batches([sorted(attempts, key=attrgetter("priority", "subject"))])

    def _queue_batches(self, batches: list[Batch]) -> None:
        for attempts in batches:
            for attempt in attempts:
                attempt.batch = None
            attempts[0].batch = attempts
            self.waiting.append(attempts[0])

    def must_give_way(self) -> bool:
        return self._preemption.overtaken_at[self._level_index] > self._since

    @property
    def has_more(self) -> bool:
        """Under a key or a limit, the end of one delivery may have let another go ahead."""
        return self.more or (self.handler.flow.exclusive and self.size > 0)

    def may_move_to_loop(self) -> bool:
        steps = self.handler_state.async_steps
        return steps is not None and not self.is_quarantined and steps.make_room()

    def split_off(self, attempt: Attempt, work: Any) -> "Slice":
        """A slice with the same claim, for one of its deliveries that goes on elsewhere."""
        handler_state = replace(self.handler_state, side_by_side=True)
        part = Slice(self.host, self.handler, self.lane.level, handler_state, self._preemption, self._since)
        part.claim, part.subjects, part.wakes_the_rest = self.claim, [attempt.subject], True
        part.waiting.append(Attempt(part, attempt.row, work))
        part.size = part.unaccounted = 1
        return part

    @property
    def makes_one_call_at_a_time(self) -> bool:
        return self.handler.flow.batch_size is not None or not self.handler_state.side_by_side

    @property
    def takes_one_slot(self) -> bool:
        """Whether the whole slice counts as one call under a concurrency limit."""
        return self.handler.flow.concurrency is not None and self.makes_one_call_at_a_time

    @property
    def may_give_back(self) -> bool:
        """A sync slice that was merely slow to claim keeps its deliveries, or none might ever run.

        So does a batch that is being split, or the search would begin anew each time.
        """
        if self.handler.flow.batch_size:
            return self.handler_state.side_by_side and not self.running and not self.calls
        return self.handler_state.side_by_side or bool(self.running) or self.calls > 0

    @property
    def may_leave_batch(self) -> bool:
        """A batch that is being split goes on until it has got somewhere, even if urgent work waits."""
        return bool(self.ended or self.returned) and (self.host.stopping or not self._search.wants_a_sample)

    @property
    def is_spent(self) -> bool:
        with self._starting:
            return not self.running and not self.waiting

    def is_one_span(self, attempts: list[Attempt]) -> bool:
        """Whether no other of its deliveries lies between the first and the last of these."""
        if len(attempts) < 2:
            return True
        subjects, ascending = [attempt.subject for attempt in attempts], sorted(self.subjects)
        return bisect_right(ascending, max(subjects)) - bisect_left(ascending, min(subjects)) == len(subjects)

    def note_pace(self) -> None:
        """Once it is over, for the size of the next claim."""
        self.handler_state.sizer.note_times(self.calls, self.busy + self.between_calls)

    def start_next(self) -> Attempt | None:
        """For deliveries that run side by side. The parts of a batch still run one by one."""
        with self._starting:
            if self.handler.flow.batch_size and self.running:
                return None
            attempt = next(drain(self.waiting), None)
            if attempt is not None:
                self.running.add(attempt)
            return attempt

    def return_waiting(self) -> None:
        self.returned += [each for first in drain(self.waiting) for each in first.batch or [first]]

    def return_unstarted(self, attempt: Attempt) -> None:
        self.returned += attempt.batch or [attempt]
        self.running.discard(attempt)

    def execute(self, attempt: Attempt, display: CallDisplay | None = None) -> None:
        """Call the handler. If it has used its transaction, that commits with the mark. Other marks come later."""
        attempt.started = started = time.perf_counter()
        attempt.deadline = deadline = started + attempt.retry.time_limit
        if display is not None:
            attempt.display = display
            attempt.show_in(display, deadline)
        self.running.add(attempt)
        try:
            try:
                if attempt.work is None:
                    raise Skip("what it was for has been pruned")
                self.handler.run(attempt)
                if attempt.transaction is not None and attempt.transaction.touched and not attempt.recorded:
                    attempt.finish()
            finally:
                attempt.deadline = math.inf
            if attempt.transaction is not None:
                _close_transaction(attempt)
        except BaseException as error:
            attempt.duration = time.perf_counter() - started
            self._after_error(attempt, error)
        else:
            attempt.duration = time.perf_counter() - started
            # A call that committed with its mark is left out: if a restore takes its writes back, it must run again.
            if (successes := self.handler_state.successes) is not None and not attempt.recorded:
                for each in attempt.batch or (attempt,):
                    successes.add(self.claim.token, each.subject, attempt.duration)
            if attempt.batch is None:
                self.ended.append(attempt)
            else:
                self._search.reset()
                self.ended.extend(attempt.share_outcome())
        finally:
            attempt.deadline = math.inf
            if display is not None:
                display.clear()
            self.calls += 1
            self.busy += attempt.duration
            self.running.discard(attempt)

    def _after_error(self, attempt: Attempt, error: BaseException) -> None:
        if os.getpid() != self.host.pid:  # the handler forked, and its child must not go on as a worker
            os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
        with suppress(Exception):  # the first error is the one to report
            _close_transaction(attempt)
        attempt.set_deadline(time.perf_counter() + _TIME_TO_JUDGE)
        together = attempt.batch or [attempt]
        stops = [each for each in verdicts.inside(attempt, error) if is_a(each, GiveWay, ClaimLost)]
        if attempt.recorded:  # the commit went through, and something after it failed
            self.ended.extend(together)
        elif stops and is_a(stops[0], MoveToLoop) and self._move_to_loop(attempt):
            self.moved.append(attempt)
        elif stops:
            if is_a(stops[0], ClaimLost):
                self.superseded += together
            self.returned += together
        else:
            verdicts.judge(attempt, error)
            if attempt.batch is None or attempt.outcome in _FOR_THE_WHOLE_BATCH:
                self._end_badly(attempt.share_outcome())
            else:
                self._split(attempt, len(together))
            if self.host.is_shutdown(error):
                raise error

    def _move_to_loop(self, attempt: Attempt) -> bool:
        if self.takes_one_slot:  # the run takes the slot along
            self.return_waiting()
        return self.handler_state.async_steps is not None and self.handler_state.async_steps.take_over(self, attempt)

    def _end_badly(self, attempts: list[Attempt]) -> None:
        self.is_due_again |= any(each.outcome in _DUE_AGAIN and not each.delay for each in attempts)
        self.ended.extend(attempts)

    @cached_property
    def _search(self) -> BatchSearch:
        """Under a rate limit each call is a claim of its own, so the search outlasts the slice."""
        return self.handler_state.search if self.handler.flow.has_rate else BatchSearch()

    def _split(self, failed: Attempt, size: int) -> None:
        split = self._search.after_failure(failed, [first.batch or [first] for first in drain(self.waiting)])
        self._end_badly(split.ended)
        if not self.handler.flow.has_rate:
            self._queue_batches(split.to_try)
        elif split.to_try:  # each part is a call, and only a claim can spend the rate
            self.part_size = math.ceil(size / 2)
            self.returned += [each for part in split.to_try for each in part]


def _link_lines(attempts: list[Attempt]) -> None:
    last: dict[str, Attempt] = {}
    for attempt in attempts:
        if attempt.key is not None:
            attempt.ahead, last[attempt.key] = last.get(attempt.key), attempt


def _close_transaction(attempt: Attempt) -> None:
    attempt.set_deadline(time.perf_counter() + _TIME_TO_CLOSE)
    attempt.close_transaction()
