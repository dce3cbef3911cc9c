"""One try at one delivery, and what a handler can ask of the engine while it runs."""

import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sqlalchemy import Connection

from celerybus.engine.activity import CallDisplay
from celerybus.engine.definition import Definition
from celerybus.engine.isolation import clean_context, scoped
from celerybus.model.outcomes import Outcome, TimeLimitExceeded
from celerybus.store import checkpoints, settling
from celerybus.store.sqlalchemy_internals import await_
from celerybus.transactions.base import HandlerTransaction

if TYPE_CHECKING:
    from asyncio import Task

T = TypeVar("T")

_DONE = Outcome.DONE


class ClaimLost(BaseException):
    """The delivery now belongs to another process, so nothing of this attempt may be committed."""


class GiveWay(BaseException):
    """Raised between two steps or pages, to hand the delivery back so that it is resumed later."""


class MoveToLoop(GiveWay):
    """Raised before an async step, so that the run is resumed on the event loop and frees its thread."""


class Host(Protocol):
    """The process that an attempt runs in."""

    pid: int

    @property
    def stopping(self) -> bool: ...
    @property
    def is_on_event_loop(self) -> bool: ...
    def is_shutdown(self, error: BaseException) -> bool: ...
    def begin_transaction(self, attempt: "Attempt") -> HandlerTransaction: ...
    def run_on_event_loop(self, body: Callable[[], T], attempt: "Attempt") -> T: ...


class SliceView(Protocol):
    """A slice, as its attempts see it."""

    host: Host
    claim: settling.Claim
    is_traced: bool  # read once for each slice, since that takes a microsecond
    size: int  # how many deliveries were claimed

    @property
    def handler(self) -> Definition: ...
    def must_give_way(self) -> bool: ...
    def may_move_to_loop(self) -> bool: ...


class Attempt:
    # Only what few attempts read or change is kept on the class, since Python finds it there more slowly.
    task: "Task[Any] | None" = None
    thread: int | None = None  # if it has one to itself
    last_checkpoint: int | None = None
    part: str | None = None  # the step that an error is in
    is_in_started_step = False  # its start is stored, so if it never returns its outcome is unknown
    timed_out = False
    is_cut_off = False  # it has gone on so long past its time limit that its work may not commit
    outage = False
    lost_server_pid: int | None = None
    used_lock: "threading.RLock | None" = None
    _borrows_loop = False  # its transaction is async, though its slice is not

    # Of an attempt that ends badly.
    detail: str | None = None
    traceback: str | None = None
    error: BaseException | None = None
    delay = 0.0
    doubtful = False  # its outside call may have taken effect

    def __init__(self, of: SliceView, row: Any, work: Any) -> None:
        """`row` is the claimed delivery, and `work` what its handler has loaded for it."""
        self.slice = of
        self.handler = handler = of.handler
        self.priority: int
        self.subject: int
        self.failures: int
        self.strikes: int
        self.key: str | None
        self.waited: float
        self.priority, _, self.subject, self.failures, crashes, self.strikes, self.key, self.waited = row[:8]
        self.number: int = self.failures + crashes + 1
        self.work = work
        self.retry = handler.retry
        self.is_async = handler.is_async
        self.batch: list[Attempt] | None = None  # those that share its call and its fate, itself included
        self.ahead: Attempt | None = None  # the one of its slice that is ahead of it in its key's line
        self.transaction: HandlerTransaction | None = None
        self.display: CallDisplay | None = None  # shared memory, where the supervisor sees a sync call
        self.started = self.duration = 0.0
        self.deadline = math.inf
        self.has_returned = False  # an error from here on is in committing the function's work
        self.outcome = _DONE
        self.recorded = False

    @property
    def row(self) -> tuple[Any, ...]:
        """The delivery as it now stands."""
        crashes = self.number - self.failures - 1
        return self.priority, None, self.subject, self.failures, crashes, self.strikes, self.key, self.waited

    def again(self) -> "Attempt":
        """The same attempt, as if it had not started."""
        return Attempt(self.slice, self.row, self.work)

    @property
    def host(self) -> Host:
        return self.slice.host

    # Calling

    def call(self, function: Callable[..., Any], args: Sequence[object]) -> Any:
        """Call the user's function, `def` or `async def`."""
        result = function(*args)
        if result is not None and isawaitable(result):
            if not self.is_async:
                return self._await_on_loop(result)
            result = await_(scoped(result))
        self.has_returned = True
        return result if self.transaction is None else self._flushed(result)

    def _flushed(self, result: T) -> T:
        if self.transaction is not None:
            if self.is_cut_off:  # the handler has swallowed the interrupt
                raise TimeLimitExceeded
            self.transaction.flush()  # now, so that what a flush listener emits joins the handler's transaction
        return result

    def _await_on_loop(self, result: Awaitable[T]) -> T:
        """For a plain function that turns out to wrap an async one."""

        def wait() -> T:
            value = await_(scoped(result))
            self.has_returned = True
            return self._flushed(value)

        self.is_async = self._borrows_loop = self.transaction is None
        return self.host.run_on_event_loop(wait, self)

    def give_way(self, *, to_urgent_work: bool) -> None:
        """At a point from which the handler can resume: stop here if the process is wanted elsewhere."""
        if self.host.stopping or (to_urgent_work and self.slice.must_give_way()):
            raise GiveWay

    def continue_where(self, *, is_async: bool) -> None:
        """At a point from which the handler can resume: stop here if what comes next belongs on another thread."""
        if self.task is not None and not is_async:
            raise GiveWay
        if self.task is None and is_async and self.slice.may_move_to_loop():
            raise MoveToLoop

    # Its transaction

    @property
    def lock(self) -> "threading.RLock":
        """A handler may emit from several threads, which then take turns on its one connection."""
        lock: threading.RLock = vars(self).setdefault("used_lock", threading.RLock())  # atomic, and free if unused
        return lock

    def open_transaction(self) -> HandlerTransaction:
        if self.transaction is None:
            self.transaction = self.host.begin_transaction(self)
        return self.transaction

    def close_transaction(self) -> None:
        """Rolls back whatever is not committed."""
        if (transaction := self.transaction) is not None:
            try:
                self._where_it_connects(lambda: self._close(transaction))
            finally:
                self.transaction = None  # only now, so that a close which hangs can still be cut

    def _close(self, transaction: HandlerTransaction) -> None:
        try:
            self.lost_server_pid = transaction.lost_server_pid or self.lost_server_pid
            self.outage |= transaction.met_an_outage
        finally:
            transaction.close()

    def _where_it_connects(self, work: Callable[[], T]) -> T:
        on_loop = self._borrows_loop and not self.host.is_on_event_loop
        return self.host.run_on_event_loop(work, self) if on_loop else work()

    def in_own_transaction(self, body: Callable[[], T], *, is_async: bool) -> T:
        """Run a step of a sync handler in a transaction of its own, on the event loop if it is async."""

        def run() -> T:
            self.is_async = is_async
            try:
                return body()
            finally:
                self.close_transaction()
                self.is_async, self._borrows_loop = self.task is not None, False

        self.close_transaction()
        return self.host.run_on_event_loop(run, self) if is_async else clean_context().run(run)

    def checkpoint(self, write: Callable[[Connection], T], *, progressed: bool = True) -> T:
        """Commit the work so far together with `write`, and go on. Progress renews the retries and the time."""

        fence = checkpoints.advance if progressed else checkpoints.require

        def fenced(connection: Connection) -> tuple[int | None, T]:
            return fence(connection, self.slice.claim, self.subject, self.last_checkpoint), write(connection)

        reached, result = self._commit(fenced)
        if progressed:
            self.last_checkpoint = reached
            self.failures, self.number = 0, 1
            self.restart_time_limit()
        return result

    def commit_alone(self, write: Callable[[Connection], T], *, progressed: bool = False) -> T:
        """Commit `write` alone, and keep no connection."""
        self.close_transaction()
        try:
            return self.checkpoint(write, progressed=progressed)
        finally:
            self.close_transaction()

    def finish(self, last: Callable[[Connection], object] | None = None) -> None:
        """Commit the handler's work together with the mark that this attempt, and its batch, has ended."""
        self.duration = time.perf_counter() - self.started
        together = self.share_outcome()

        def mark(connection: Connection) -> None:
            self.require_its_progress(connection)
            settling.settle(connection, self.slice.claim, together, in_one_span=len(together) == self.slice.size)
            if last is not None:
                last(connection)

        self._commit(mark)
        for attempt in together:
            attempt.recorded = True

    def require_its_progress(self, connection: Connection) -> None:
        """Before its end is stored, which must not be if a restore has taken back one of its steps or pages."""
        if self.last_checkpoint is not None:
            checkpoints.require(connection, self.slice.claim, self.subject, self.last_checkpoint)

    def has_lost_progress(self, connection: Connection) -> bool:
        last = self.last_checkpoint
        return last is not None and not checkpoints.stands(connection, self.slice.claim, self.subject, last)

    def _commit(self, fenced: Callable[[Connection], T]) -> T:
        try:
            return self._where_it_connects(lambda: self.open_transaction().commit(fenced))
        except Exception as error:
            if settling.is_lost_claim(error):
                raise ClaimLost from None
            raise

    def share_outcome(self) -> "list[Attempt]":
        """Give the rest of its batch the same ending, and return them all."""
        if self.batch is None:
            return [self]
        for other in self.batch:
            other.duration, other.outcome, other.recorded = self.duration, self.outcome, self.recorded
            if self.outcome is not Outcome.DONE:
                other.detail, other.delay = self.detail, self.delay
        return self.batch

    # Its time limit

    def restart_time_limit(self) -> None:
        self.extend_time_limit()
        self.timed_out = self.is_cut_off = False

    def extend_time_limit(self) -> None:
        self.set_deadline(time.perf_counter() + self.retry.time_limit)

    def set_deadline(self, deadline: float) -> None:
        self.deadline = deadline
        if (display := self.display) is not None:
            self.show_in(display, deadline)

    def show_in(self, display: CallDisplay, deadline: float) -> None:
        """Put this call in the shared memory that the process's supervisor reads."""
        subject = 0 if self.batch and len(self.batch) > 1 else self.subject
        display.show(deadline, subject, self.slice.claim, self.retry)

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
