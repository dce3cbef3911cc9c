"""A worker with no broker and no threads: the engine's own claims and slices, one delivery at a time."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.util import greenlet_spawn

from celerybus.engine.attempt import Attempt
from celerybus.engine.executor.executor import Executor
from celerybus.engine.handler import Handler
from celerybus.engine.heartbeat import Heartbeat
from celerybus.engine.isolation import clean_context
from celerybus.engine.reporting import Failure, Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model.errors import BusError
from celerybus.model.raised import is_a
from celerybus.runtime import Runtime
from celerybus.store import crashes, deliveries, fan_out
from celerybus.store.cursors import START
from celerybus.store.wake_ups import Lane, WakeUp
from celerybus.testing.crashes import Crashes
from celerybus.transactions.handler import Unit

T = TypeVar("T")

_MOST_ATTEMPTS = 200  # at one delivery, with no time passing


class SilentSender(WakeUpSender):
    """Its own publisher. It keeps only how long each lane is held back, by a rate limit or a batch's wait."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.database, self, runtime.preemption)
        self.held_back: dict[Lane, float] = {}

    def wake(self, wake_ups: Sequence[tuple[str, str, WakeUp]]) -> None: ...
    def announce_events(self, level: int) -> None: ...
    def waiting_at(self, level: int) -> None: ...
    def publish(self, reserved: object) -> None: ...
    def now(self, lanes: Collection[Lane]) -> None: ...
    def after_commit(self, connection: Connection, lane: Lane) -> None: ...

    def later(self, lane: Lane, delay: float = 0.0) -> None:
        if delay:
            self.held_back[lane] = delay


class Loop:
    """Runs async handlers on the loop of the test that awaits them, or else on one that lasts as long as the test."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.engine = engine
        self.awaiting: asyncio.AbstractEventLoop | None = None
        self._own = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    @property
    def is_current(self) -> bool:
        return asyncio._get_running_loop() is not None

    def share_for(self, attempt: Attempt) -> None:
        """One call runs at a time, so none waits for a connection."""

    def run(self, body: Callable[[], T], attempt: Attempt | None = None) -> T:
        if self.awaiting is not None:
            return asyncio.run_coroutine_threadsafe(greenlet_spawn(body), self.awaiting).result()
        return _off_any_loop(lambda: self._own.run(greenlet_spawn(body), context=clean_context()))

    def close(self) -> None:
        _off_any_loop(self._own.close)


def _off_any_loop(work: Callable[[], T]) -> T:
    if asyncio._get_running_loop() is None:
        return work()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


class _NoHeartbeat(Heartbeat):
    """No other process is there to take this one for dead."""

    def require_fresh(self) -> None: ...


class Worker(Executor):
    def __init__(self, runtime: Runtime, wake_up_sender: SilentSender) -> None:
        super().__init__(runtime)
        self.watchdog.stop()  # a time limit would interrupt a debugger
        self.heartbeat = _NoHeartbeat(self.database, self.process)
        self.held_back = wake_up_sender.held_back
        self.failures: list[Failure] = []
        self.crashes = Crashes()
        self.test_loop = Loop(runtime.database.async_engine(1))

    @property
    def loop(self) -> Any:
        return self.test_loop

    def is_shutdown(self, error: BaseException) -> bool:
        """Ctrl-C ends the test."""
        return is_a(error, KeyboardInterrupt)

    def new_transaction(self, attempt: Attempt) -> Unit:
        return self.crashes.armed(super().new_transaction(attempt), attempt)

    def persistently(self, work: Callable[[Connection], T]) -> T:
        """A test must fail, not wait for ever."""
        with self.database.transaction() as connection:
            return work(connection)

    def drain(self) -> bool:
        """Run all that is due, most important first. Returns False if a crash cut that short."""
        self.reporter = Reporter(self.database, [*self.runtime.failure_hooks, self.failures.append])
        by_id = {handler.id: handler for handler in self.runtime.handlers}
        turns: Counter[Lane] = Counter()
        attempts: Counter[tuple[Handler, int]] = Counter()
        while True:
            self.held_back.clear()
            lanes = sorted(self._due(by_id), key=lambda lane: (lane.level, turns[lane], lane.handler_id))
            ran = next((lane for lane in lanes if self._run_slice(by_id[lane.handler_id], lane, attempts)), None)
            if ran is None:
                return True
            if self.crashes.has_struck:
                self.crashes.has_struck = False
                return False
            turns[ran] += 1

    def _due(self, handler_ids: Collection[int]) -> set[Lane]:
        with self.database.transaction() as connection:
            while fan_out.next_batch(connection, START).last:
                pass
            return deliveries.due_lanes(connection, handler_ids)

    def _run_slice(self, handler: Handler, lane: Lane, attempts: Counter[tuple[Handler, int]]) -> bool:
        """Returns whether anything changed."""
        claimed = self.claimer(handler).claim(lane.level, 0.0, size=1)
        attempts.update(tried := [(handler, attempt.subject) for attempt in claimed.waiting])
        try:
            if any(attempts[each] > _MOST_ATTEMPTS for each in tried):
                raise BusError(f"The {handler} was tried {_MOST_ATTEMPTS} times with no delay, and is not done.")
            if handler.is_async:
                self.loop.run(claimed.run)
            else:
                _off_any_loop(claimed.run)  # a sync handler may call asyncio.run()
        finally:
            if self.crashes.has_struck:
                self.persistently(lambda connection: crashes.rescue(connection, self.process.id))
            self.close(claimed)
        return bool(claimed.size) or (claimed.more and lane not in self.held_back)
