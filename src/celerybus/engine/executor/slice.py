"""A slice: the deliveries of one claim, run and recorded."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from celerybus.engine import verdicts
from celerybus.engine.activity import CallSlot
from celerybus.engine.attempt import Attempt, ClaimLost, GiveWay
from celerybus.engine.executor import splitting
from celerybus.engine.handler import Handler
from celerybus.engine.isolation import clean_context
from celerybus.model.outcomes import Outcome, Skip
from celerybus.model.priorities import LEVELS
from celerybus.model.raised import is_a
from celerybus.store import keys, limits, locks, settling, terminating, wake_ups
from celerybus.store.wake_ups import Lane

if TYPE_CHECKING:
    from celerybus.engine.executor.executor import Executor


_DUE_AGAIN = frozenset({Outcome.RETRYING, Outcome.POSTPONED})
_FOR_THE_WHOLE_BATCH = frozenset({Outcome.POSTPONED, Outcome.INTERRUPTED})
_TIME_TO_JUDGE = 10.0  # an error's own methods run while it is described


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
        self.held = settling.Claim(handler.kind, lane.handler_id, token)
        self.claimed_at = time.monotonic()
        self.thread = threading.get_ident()
        self.more = False  # another claim would find work
        self.wakes_the_rest = False  # its process will not make that claim soon, so recording sends a wake-up
        self.size = 0
        self.bytes = 0  # of its large payloads
        self.slot: CallSlot | None = None  # shows the supervisor a sync slice's call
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
            self._queue_batches([sorted(attempts, key=attrgetter("priority", "subject"))])

    def _queue_batches(self, batches: list[list[Attempt]]) -> None:
        for attempts in batches:
            for attempt in attempts:
                attempt.batch = None
            attempts[0].batch = attempts
            self.waiting.append(attempts[0])

    def must_give_way(self) -> bool:
        return self.executor.preemption.rung_at[self._place] > self._turn_began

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
        """A sync slice that was merely slow to claim keeps its deliveries, or none might ever run.

        So does a batch that is being split, or the search would begin anew each time.
        """
        if self.handler.flow.batch_size:
            return self.handler.is_async and not self.running and not self.calls
        return self.handler.is_async or bool(self.running) or self.calls > 0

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
        is_async = self.handler.is_async  # then each call's task has a context of its own
        for attempt in _drain(self.waiting):
            if is_async:
                self.execute(attempt)
            else:
                clean_context().run(self.execute, attempt)
            if self.handler.records_each:
                self.record()
            if self.must_give_way() and (attempt.batch is None or self._may_leave_batch):
                return

    @property
    def _may_leave_batch(self) -> bool:
        """One that is being split goes on until it has got somewhere."""
        return bool(self.ended or self._returned) and (self.executor.stopping or not self._search.wants_a_sample)

    @cached_property
    def _search(self) -> splitting.Search:
        """Under a rate limit each call is a claim of its own, so the search outlasts the slice."""
        return self.executor.claimer(self.handler).search if self.handler.flow.rate else splitting.Search()

    def execute(self, attempt: Attempt) -> None:
        attempt.started = started = time.perf_counter()
        attempt.set_deadline(started + attempt.retry.time_limit)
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
                self._close_transaction(attempt)
        except BaseException as error:
            attempt.duration = time.perf_counter() - started
            self._after_error(attempt, error)
        else:
            attempt.duration = time.perf_counter() - started
            if attempt.batch is None:
                self.ended.append(attempt)
            else:
                self._search.reset()
                self.ended.extend(attempt.share_outcome())
        finally:
            attempt.deadline = math.inf
            if self.slot is not None:
                self.slot.cells[0] = 0.0
            self.calls += 1
            self.busy += attempt.duration
            self.running.discard(attempt)

    def _close_transaction(self, attempt: Attempt) -> None:
        attempt.set_deadline(math.inf)
        attempt.close_transaction()

    def return_unstarted(self, attempt: Attempt) -> None:
        self._returned += attempt.batch or [attempt]
        self.running.discard(attempt)

    def _after_error(self, attempt: Attempt, error: BaseException) -> None:
        if os.getpid() != self.executor.process.pid:  # the handler forked, and its child must not go on as a worker
            os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
        with suppress(Exception):  # the first error is the one to report
            self._close_transaction(attempt)
        attempt.set_deadline(time.perf_counter() + _TIME_TO_JUDGE)
        together = attempt.batch or [attempt]
        signals = [each for each in verdicts.inside(attempt, error) if is_a(each, GiveWay, ClaimLost)]
        if attempt.recorded:  # the commit went through, and something after it failed
            self.ended.extend(together)
        elif signals:
            self._returned += together
            if is_a(signals[0], ClaimLost):
                self.executor.reporter.lost(self.handler, together)
        else:
            verdicts.judge(attempt, error)
            if attempt.batch is None or attempt.outcome in _FOR_THE_WHOLE_BATCH:
                self._end_badly(attempt.share_outcome())
            else:
                self._search_batch(attempt, together)
            if self.executor.is_shutdown(error):
                raise error

    def _end_badly(self, attempts: list[Attempt]) -> None:
        self._due_again |= any(each.outcome in _DUE_AGAIN and not each.delay for each in attempts)
        self.ended.extend(attempts)

    def _search_batch(self, failed: Attempt, batch: list[Attempt]) -> None:
        """Try parts of it, at no cost in attempts, until the events to blame fail alone or all are seen to fail."""
        search, claimer = self._search, self.executor.claimer(self.handler)
        if verdicts.may_pass(failed):
            search.note_failure(len(batch))
        else:
            search.reset()  # the handler has said that it is an event's own fault
        untried = [first.batch or [first] for first in _drain(self.waiting)]
        if len(batch) == 1:
            self._end_badly(batch)
        else:
            untried += splitting.halves([failed.again(), *batch[1:]])
        rest = [each for part in untried for each in part]
        is_last = any(each.retry.delay_after(each.failures + 1) is None for each in rest or batch)
        blames_all = search.blames_all(is_last_attempt=is_last)
        if blames_all and rest:
            verdicts.judge_alike(rest, failed)
            self._end_badly(rest)
            search.reset()
        elif self.handler.flow.rate:  # each part is a call, and only a claim can spend the rate
            self._returned += rest
            if rest or blames_all:
                claimer.resize_batches(None if blames_all else len(batch) // 2)
        elif rest:
            self._queue_batches(splitting.with_a_sample_first(untried) if search.wants_a_sample else untried)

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
            freed = (
                [each.key for each in ended if each.recorded and each.key is not None]
                if self.handler.flow.keyed
                else []
            )
            if not (unrecorded or returned or lanes):
                self.executor.claimer(self.handler).freed_keys += freed  # a claim follows, and takes them along
            else:
                whole_claim = none_under_way and accounted == self.unaccounted
                settled, woken = self.executor.persistently(
                    lambda on: (self._store(on, unrecorded, returned, freed, whole_claim), wake_ups.reserve(on, lanes))
                )
                self.executor.wake_up_sender.publish(woken)
                if len(settled) < len(unrecorded):
                    lost = [attempt for attempt in unrecorded if attempt.subject not in settled]
                    self.executor.reporter.lost(self.handler, lost)
                    ended = [attempt for attempt in ended if attempt.recorded or attempt.subject in settled]
            self.unaccounted -= accounted
            self.executor.reporter.ended(self.handler, ended)

    def _store(
        self, connection: Connection, ended: list[Attempt], returned: list[Attempt], freed: list[str], whole_claim: bool
    ) -> set[int]:
        for attempt in ended:
            if attempt.dead_backend is not None:  # the server may not know yet, and still hold its locks
                terminating.end_transactions(connection, self.executor.process.id, attempt.dead_backend)
        if freed:
            locks.lock(connection, self.handler.id, shared=True)
            keys.unblock(connection, self.handler.id, freed)
        if returned:
            settling.give_back(connection, self.held, {each.subject: each.key for each in returned})
            if self.takes_a_place and not whole_claim:  # the last has gone, and another still runs
                limits.hold_place(connection, self.handler.id, self.held.token, [row.subject for row in self._rows])
        return settling.settle(connection, self.held, ended, whole_claim=whole_claim) if ended else set()
