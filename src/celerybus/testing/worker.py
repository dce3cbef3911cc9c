"""A worker with no broker and no threads: the engine's own claims and slices, one delivery at a time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from sqlalchemy import Connection

from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.in_caller import ClaimerOfOne
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.recorder import Recorder
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.sync_runner import run_one_by_one
from celerybus.engine.handler import Handler
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.reporting import Failure, Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model.errors import BusError
from celerybus.runtime import Runtime
from celerybus.store import crashes, deliveries, fan_out, for_tests, run_signals
from celerybus.store.cursors import START
from celerybus.store.database import Database
from celerybus.store.sql import clock
from celerybus.store.wake_ups import Lane, WakeUp, new_token
from celerybus.testing.crashes import Crashes
from celerybus.testing.host import TestHost, off_any_loop

PAST = 0.002  # SQLite's clock counts in milliseconds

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


def due_lanes(database: Database, handler_ids: Collection[int]) -> set[Lane]:
    """What a worker's main process would wake, once it had fanned out every event."""
    with database.transaction() as connection:
        while fan_out.next_batch(connection, START).last:
            pass
        return deliveries.due_lanes(connection, handler_ids)


def run_all_due(database: Database, handlers: Iterable[Handler], run: Callable[[Handler, Lane], bool]) -> None:
    """Most important first, and lanes of one level in turn. `run` returns whether it changed anything."""
    by_id = {handler.id: handler for handler in handlers}
    turns: Counter[Lane] = Counter()
    while True:
        lanes = sorted(due_lanes(database, by_id), key=lambda lane: (lane.level, turns[lane], lane.handler_id))
        if (ran := next((lane for lane in lanes if run(by_id[lane.handler_id], lane)), None)) is None:
            return
        turns[ran] += 1


def skip_ahead(database: Database, seconds: float) -> None:
    """Move the clock to just past that time, and make ready what has then fallen due."""
    clock.offset += max(seconds, 0) + PAST
    with database.transaction() as connection:
        deliveries.promote(connection)
        run_signals.act_on_due(connection)


class Worker:
    """It has no watchdog, since a time limit would interrupt a debugger, and no heartbeat, since it is alone."""

    def __init__(self, runtime: Runtime, sender: SilentSender) -> None:
        self.runtime, self.database, self.held_back = runtime, runtime.database, sender.held_back
        self.failures: list[Failure] = []
        self.crashes = Crashes()
        self.host = TestHost(runtime.handler_transactions(), self.database.async_engine(1), self.crashes)
        self._id, self._sender = new_token(), sender
        self._slices = OpenSlices(Quarantine(has_process_to_spare=False))
        self._recorder = Recorder(self.database, self._id, self._slices, sender, runtime.reporter())
        self._recorder.rides_out_outages = False  # a test must fail, not wait for ever
        self._claimers: dict[Handler, Claimer] = {}

    def _claimer(self, handler: Handler) -> Claimer:
        if handler not in self._claimers:
            parts = self.host, self.database, self._slices, self._sender, self.runtime.preemption
            self._claimers[handler] = Claimer(handler, *parts, owner=lambda: self._id)
        return self._claimers[handler]

    def report_to_hooks(self, *more: Callable[[Failure], object]) -> None:
        self._recorder.reporter = Reporter(self.database, [*self.runtime.failure_hooks, *more])

    def drain(self) -> bool:
        """Run all that is due. Returns False if a crash cut that short."""
        self.report_to_hooks(self.failures.append)
        self.held_back.clear()
        with self.database.transaction(writes=False) as connection:
            began = for_tests.now(connection)  # the clock runs on, so a turn may fall due just after the last look
        run_all_due(self.database, self.runtime.handlers, partial(self._run_slice, Counter()))
        with self.database.transaction(writes=False) as connection:
            for lane, wait in for_tests.next_turns(connection, began).items():
                self.held_back[lane] = min(wait, self.held_back.get(lane, wait))
        has_crashed, self.crashes.has_struck = self.crashes.has_struck, False
        return not has_crashed

    def _run_slice(self, attempts: Counter[tuple[Handler, int]], handler: Handler, lane: Lane) -> bool:
        if self.crashes.has_struck:
            return False
        self.held_back.pop(lane, None)
        claimed = self._claimer(handler).claim(lane.level, 0.0, size=1)
        tried = list(claimed.waiting)

        def unless_endless(run: Callable[[], None]) -> None:
            if any(attempts[handler, each.subject] >= _MOST_ATTEMPTS for each in tried):
                raise BusError(f"The {handler} was tried {_MOST_ATTEMPTS} times with no delay, and is not done.")
            run()

        self.perform(claimed, unless_endless)
        attempts.update((handler, each.subject) for each in tried if not each.delay)
        return bool(claimed.size) or (claimed.more and lane not in self.held_back)

    # What `bus.run` needs.

    def claimer(self, handler: Handler, preemption: PreemptionFlags) -> ClaimerOfOne:
        parts = self.host, self.database, self._slices, self._sender, preemption
        return ClaimerOfOne(handler, *parts, owner=lambda: self._id)

    def perform(self, claimed: Slice, around: Callable[[Callable[[], None]], None]) -> None:
        run = partial(around, partial(run_one_by_one, claimed, self._recorder))
        try:
            if claimed.handler.is_async:
                self.host.run_on_event_loop(run)
            else:
                off_any_loop(run)  # a sync handler may call asyncio.run()
        finally:
            if self.crashes.has_struck:
                with self.database.transaction() as connection:
                    crashes.rescue(connection, self._id)
            self._recorder.close(claimed)

    def pause(self, seconds: float) -> None:
        skip_ahead(self.database, seconds)
