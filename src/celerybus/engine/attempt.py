"""One try at one delivery, and what a handler can ask of the engine while it runs."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.util import await_

from celerybus.engine.activity import CallSlot
from celerybus.engine.isolation import clean_context
from celerybus.model.outcomes import Outcome
from celerybus.store import settling
from celerybus.transactions.handler import Unit

if TYPE_CHECKING:
    from asyncio import Task

    from celerybus.engine.executor.slice import Slice

T = TypeVar("T")


class ClaimLost(BaseException):
    """The delivery now belongs to another process, so nothing of this attempt may be committed."""


class GiveWay(BaseException):
    """Between two units of work: hand the delivery back, to be resumed."""


class Attempt:
    # What most attempts never change is kept on the class: making one is on the hot path.
    batch: "list[Attempt] | None" = None  # those that share its call and its fate, itself included
    unit: Unit | None = None
    task: "Task[Any] | None" = None
    started = 0.0
    deadline = math.inf
    part: str | None = None  # the step that an error is in
    is_in_announced_step = False  # so if it never returns, that step's outcome is unknown
    timed_out = False
    outage = False
    dead_backend: int | None = None
    _borrows_loop = False  # its unit is async, though it is called from a sync slice

    duration = 0.0
    outcome = Outcome.DONE
    detail: str | None = None
    traceback: str | None = None
    error: BaseException | None = None
    delay = 0.0
    doubtful = False
    recorded = False

    def __init__(self, of: "Slice", row: Any, work: Any) -> None:
        self.slice = of
        self.priority: int
        self.subject: int
        self.failures: int
        self.strikes: int
        self.key: str | None
        self.waited: float
        self.priority, _, self.subject, self.failures, crashes, self.strikes, self.key, self.waited = row
        self.number: int = self.failures + crashes + 1
        self.work = work
        self.retry = of.handler.retry
        self.is_async = of.handler.is_async

    def again(self) -> "Attempt":
        """The same attempt, as if it had not started."""
        crashes = self.number - self.failures - 1
        row = self.priority, None, self.subject, self.failures, crashes, self.strikes, self.key, self.waited
        return Attempt(self.slice, row, self.work)

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Call the user's function, `def` or `async def`."""
        result = function(*args)
        if result is None or not isawaitable(result):
            return result
        return await_(result) if self.is_async else self._await_on_loop(result)

    def _await_on_loop(self, result: Awaitable[T]) -> T:
        """For a plain function that turns out to wrap an async one."""

        def wait() -> T:
            value = await_(result)
            if self.unit is not None:
                self.unit.session.flush()
            return value

        self.is_async = self._borrows_loop = self.unit is None
        return self.slice.executor.loop.run(wait, self)

    def _with_unit(self, work: Callable[[], T]) -> T:
        on_loop = self._borrows_loop and not self.slice.executor.loop.is_current
        return self.slice.executor.loop.run(work, self) if on_loop else work()

    def open_transaction(self) -> Unit:
        if self.unit is None:
            self.unit = self.slice.executor.new_transaction(self)
        return self.unit

    def close_transaction(self) -> None:
        """Rolls back whatever is not committed."""
        unit, self.unit = self.unit, None
        if unit is not None:
            if unit.connection is not None and unit.connection.invalidated:
                self.dead_backend = unit.connection.backend_pid
            self.outage |= unit.broken
            self._with_unit(unit.close)

    def checkpoint(self, write: Callable[[Connection], T], *, progressed: bool = True) -> T:
        """Commit the unit so far together with `write`, and go on. Progress renews the retries and the time."""

        def fenced(connection: Connection) -> T:
            if not settling.fence(connection, self.slice.held, self.subject, progressed=progressed):
                raise ClaimLost
            return write(connection)

        result = self._with_unit(lambda: self.open_transaction().commit(fenced))
        if progressed:
            self.failures, self.number = 0, 1
            self.restart_time_limit()
        return result

    def note(self, write: Callable[[Connection], T], *, progressed: bool = False) -> T:
        """Commit `write` alone, and keep no connection."""
        self.close_transaction()
        try:
            return self.checkpoint(write, progressed=progressed)
        finally:
            self.close_transaction()

    def restart_time_limit(self) -> None:
        self.extend_time_limit()
        self.timed_out = False

    def extend_time_limit(self) -> None:
        self.set_deadline(time.perf_counter() + self.retry.time_limit)

    def set_deadline(self, deadline: float) -> None:
        self.deadline = deadline
        if (slot := self.slice.slot) is not None:
            self.show_in(slot, deadline)

    def show_in(self, slot: CallSlot, deadline: float) -> None:
        """For the process's supervisor."""
        subject = 0 if self.batch and len(self.batch) > 1 else self.subject
        slot.hold(deadline, subject, self.slice.held, self.retry)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For a wait that the engine imposes, which must not use up the handler's time."""
        left = self.deadline - time.perf_counter()
        if left <= 0 or left == math.inf:
            yield
            return
        self.set_deadline(math.inf)
        try:
            yield
        finally:
            self.set_deadline(time.perf_counter() + left)

    def finish(self, last: Callable[[Connection], object] | None = None) -> None:
        """Commit the unit together with the mark that this attempt, and its batch, has ended."""
        self.duration = time.perf_counter() - self.started
        unit, together = self.open_transaction(), self.share_outcome()

        def mark(connection: Connection) -> None:
            how = {"whole_claim": len(together) == self.slice.size, "may_commit": not last and unit.has_no_more_to_say}
            if not settling.settle_in_handler(connection, self.slice.held, together, **how):
                raise ClaimLost
            if last is not None:
                last(connection)

        self._with_unit(lambda: unit.commit(mark))
        for attempt in together:
            attempt.recorded = True

    def share_outcome(self) -> "list[Attempt]":
        if self.batch is None:
            return [self]
        for other in self.batch:
            other.duration, other.outcome, other.recorded = self.duration, self.outcome, self.recorded
            if self.outcome is not Outcome.DONE:
                other.detail, other.delay = self.detail, self.delay
        return self.batch

    def in_own_transaction(self, body: Callable[[], T], *, is_async: bool) -> T:
        """Run a part of a sync handler in a unit of its own, on the event loop if it is async."""

        def run() -> T:
            self.is_async = is_async
            try:
                return body()
            finally:
                self.close_transaction()
                self.is_async = self._borrows_loop = False

        self.close_transaction()
        return self.slice.executor.loop.run(run, self) if is_async else clean_context().run(run)

    def give_way(self, *, to_urgent_work: bool) -> None:
        """At a point from which the handler can resume: stop here if the process is wanted elsewhere."""
        if self.slice.executor.stopping or (to_urgent_work and self.slice.must_give_way()):
            raise GiveWay
