"""A slice: the deliveries of one claim, run and recorded."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from celerybus.delivery import verdicts
from celerybus.delivery.attempt import Attempt, ClaimLost, GiveWay
from celerybus.delivery.handler import Handler
from celerybus.outcomes import Outcome, Skip
from celerybus.priorities import LEVELS
from celerybus.store import limits, settling, terminating, wake_ups
from celerybus.store.wake_ups import Lane

if TYPE_CHECKING:
    from celerybus.delivery.executor import Executor


_DUE_AGAIN = frozenset({Outcome.RETRYING, Outcome.POSTPONED})


def _drain(attempts: deque[Attempt]) -> Iterator[Attempt]:
    """Another thread may be taking from the same deque; each attempt goes to one of them."""
    try:
        while True:
            yield attempts.popleft()
    except IndexError:
        return


class Slice:
    def __init__(self, executor: "Executor", handler: Handler, lane: Lane, token: int, turn_began: float) -> None:
        self.executor = executor
        self.handler = handler
        self.lane = lane
        self.held = settling.Held(handler.kind, lane.handler_id, token)
        self.claimed_at = time.monotonic()
        self.thread = threading.get_ident()
        self.more = False  # another claim would find work
        self.wakes_the_rest = False  # its process will not make that claim soon, so recording sends a wake-up
        self.size = 0
        self.waiting: deque[Attempt] = deque()
        self.running: set[Attempt] = set()
        self.ended: deque[Attempt] = deque()
        self.calls, self.busy = 0, 0.0
        self.holds_suspect = False
        self.unaccounted = 0  # deliveries neither recorded nor given back
        self._place = LEVELS.index(lane.level)
        self._turn_began = turn_began
        self._rows: Sequence[Any] = ()
        self._returned: list[Attempt] = []
        self._due_again = False  # a retry without a delay
        self._recording = threading.Lock()
        self._starting = threading.Lock()

    def fill(self, rows: Sequence[Any], work: Mapping[int, Any]) -> None:
        attempts = [Attempt(self, row, work.get(row.subject)) for row in rows]
        self.size = self.unaccounted = len(attempts)
        self._rows = rows
        if self.handler.flow.batch_size is None:
            self.waiting.extend(attempts)
        elif attempts:
            self._queue_batch(attempts)

    def _queue_batch(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            attempt.batch = None
        attempts[0].batch = attempts
        self.waiting.appendleft(attempts[0])

    def must_give_way(self) -> bool:
        return self.executor.bell.rung_at[self._place] > self._turn_began

    @property
    def has_more(self) -> bool:
        """What has just ended may have freed a key, or a place under a limit."""
        return self.more or (self.handler.flow.exclusive and self.size > 0)

    @property
    def takes_a_place(self) -> bool:
        """Under a concurrency limit, as a whole."""
        return self.handler.flow.concurrency is not None and self.handler.runs_one_by_one

    @property
    def has_begun(self) -> bool:
        """A sync slice that was merely slow to claim keeps its deliveries, or none might ever run."""
        return self.handler.is_async or bool(self.running) or (self.calls > 0 and not self.handler.flow.batch_size)

    @property
    def is_spent(self) -> bool:
        with self._starting:
            return not self.running and not self.waiting

    def start_next(self) -> Attempt | None:
        """For deliveries that run side by side. A batch's halves still run in turn."""
        with self._starting:
            if self.handler.flow.batch_size and self.running:
                return None
            attempt = next(_drain(self.waiting), None)
            if attempt is not None:
                self.running.add(attempt)
            return attempt

    def run(self) -> None:
        """One after another, until more important work waits. The first always runs."""
        for attempt in _drain(self.waiting):
            self.execute(attempt)
            if self.handler.records_each:
                self.record()
            # A batch that is being split goes on until it has got somewhere.
            if self.must_give_way() and (attempt.batch is None or self.ended or self._returned):
                return

    def execute(self, attempt: Attempt) -> None:
        attempt.started = started = time.perf_counter()
        attempt.deadline = started + attempt.retry.time_limit
        self.running.add(attempt)
        try:
            try:
                if attempt.work is None:
                    raise Skip("what it was for has been pruned")
                self.handler.run(attempt)
                if attempt.unit is not None and attempt.unit.touched and not attempt.recorded:
                    attempt.finish()
            finally:
                attempt.deadline = math.inf
                if attempt.unit is not None:
                    attempt.close_unit()
        except BaseException as error:
            attempt.duration = time.perf_counter() - started
            self._after_error(attempt, error)
        else:
            attempt.duration = time.perf_counter() - started
            if attempt.batch is None:
                self.ended.append(attempt)
            else:
                self.ended.extend(attempt.share_outcome())
        finally:
            self.calls += 1
            self.busy += attempt.duration
            self.running.discard(attempt)

    def _after_error(self, attempt: Attempt, error: BaseException) -> None:
        together = attempt.batch or [attempt]
        if attempt.recorded:  # the commit went through, and something after it failed
            self.ended.extend(together)
        elif isinstance(error, GiveWay | ClaimLost):
            self._returned += together
            if isinstance(error, ClaimLost):
                self.executor.reporter.lost(self.handler, together)
        else:
            verdicts.judge(attempt, error)
            self._due_again |= attempt.outcome in _DUE_AGAIN and not attempt.delay
            if len(together) > 1 and attempt.outcome not in (Outcome.POSTPONED, Outcome.INTERRUPTED):
                self._split(attempt, together)
            else:
                self.ended.extend(attempt.share_outcome())
            if verdicts.is_shutdown(attempt, error):
                raise error

    def _split(self, failed: Attempt, batch: list[Attempt]) -> None:
        """Try each half, at no cost in attempts, until the event that is to blame fails alone."""
        batch = [failed.again(), *batch[1:]]
        middle = len(batch) // 2
        if self.handler.flow.rate:  # each half is a call, and only a claim can spend the rate
            self._returned += batch
            self.executor.claimer(self.handler).halve_batches(middle)
            return
        self._queue_batch(batch[middle:])
        self._queue_batch(batch[:middle])

    def record(self, *, giving_back: bool = False) -> None:
        """Record what has ended, and if asked release what has not started. Any thread may call this."""
        with self._recording:
            none_under_way = not self.running and (giving_back or not self.waiting)
            ended = list(_drain(self.ended))
            returned, self._returned = self._returned, []
            if giving_back:
                returned += [each for first in _drain(self.waiting) for each in first.batch or [first]]
            self.more |= bool(returned) or self._due_again
            accounted = len(ended) + len(returned)
            unrecorded = [attempt for attempt in ended if not attempt.recorded]
            lanes = [self.lane] if self.wakes_the_rest and self.has_more else []
            if unrecorded or returned or lanes:
                whole_claim = none_under_way and accounted == self.unaccounted
                settled, woken = self.executor.persistently(
                    lambda on: (self._store(on, unrecorded, returned, whole_claim), wake_ups.reserve(on, lanes))
                )
                self.executor.waker.publish(woken)
                if len(settled) < len(unrecorded):
                    lost = [attempt for attempt in unrecorded if attempt.subject not in settled]
                    self.executor.reporter.lost(self.handler, lost)
                    ended = [attempt for attempt in ended if attempt.recorded or attempt.subject in settled]
            self.unaccounted -= accounted
            self.executor.reporter.ended(self.handler, ended)

    def _store(
        self, connection: Connection, ended: list[Attempt], returned: list[Attempt], whole_claim: bool
    ) -> set[int]:
        for attempt in ended:
            if attempt.dead_backend is not None:  # the server may not know yet, and still hold its locks
                terminating.end_transactions(connection, self.executor.process.id, attempt.dead_backend)
        if returned:
            settling.give_back(connection, self.held, {each.subject: each.key for each in returned})
            if self.takes_a_place and not whole_claim:  # the last has gone, and another still runs
                limits.hold_place(connection, self.handler.id, self.held.token, [row.subject for row in self._rows])
        return settling.settle(connection, self.held, ended, whole_claim=whole_claim) if ended else set()
