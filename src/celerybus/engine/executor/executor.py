"""The part of a process that runs handlers."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from sqlalchemy import Connection, exc

from celerybus.engine.activity import Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import BackgroundLoop, log, pause_after_scan
from celerybus.engine.executor.async_runner import AsyncRunner
from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.event_loop import Loop
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.sync_runner import take_turn
from celerybus.engine.executor.watchdog import Watchdog
from celerybus.engine.handler import Handler
from celerybus.engine.heartbeat import Heartbeat, this_process
from celerybus.engine.isolation import Quarantine
from celerybus.engine.reporting import Reporter
from celerybus.model.raised import is_a
from celerybus.store import processes, settling, wake_ups
from celerybus.store.outages import brief, is_outage
from celerybus.store.wake_ups import WakeUp
from celerybus.transactions.handler import Unit

if TYPE_CHECKING:
    from celerybus.runtime import Runtime

T = TypeVar("T")

_PATIENCE_WHILE_STOPPING = 10.0
_WAIT_FOR_OTHERS = 1.0


class Executor:
    def __init__(
        self,
        runtime: "Runtime",
        *,
        parent_id: int | None = None,
        activity: Activity | None = None,
        is_replaceable: bool = False,
    ) -> None:
        """A replaceable process is a pool's child: its supervisor may kill it, and Celery then starts another."""
        self.runtime = runtime
        self.database, self.wake_up_sender, self.preemption = (
            runtime.database,
            runtime.wake_up_sender,
            runtime.preemption,
        )
        self.is_replaceable = is_replaceable
        self.process = this_process("child", parent_id=parent_id)
        self.activity = activity or Activity.private()
        self.activity.open(self.process.id)
        self.quarantine = Quarantine(has_process_to_spare=is_replaceable)
        self.started_loop: Loop | None = None
        self.heartbeat = Heartbeat(self.database, self.process, self._cut_connections)
        self.reporter = Reporter(self.database, runtime.failure_hooks)
        self.watchdog = Watchdog(self)
        self.told_to_stop = False
        self._claimers: dict[Handler, Claimer] = {}
        self._pumps: dict[Handler, AsyncRunner] = {}
        self._stray_claims_due = self._checked_connection = 0.0
        self._making = threading.RLock()
        self._bookkeeper = BackgroundLoop("bookkeeper", self._keep_books)

    def start(self) -> "Executor":
        self.database.introduce(self.process.id)
        self.heartbeat.background.start()
        self._bookkeeper.start()
        return self

    @property
    def stopping(self) -> bool:
        return self.told_to_stop or self.preemption.stopping

    def is_shutdown(self, error: BaseException) -> bool:
        """As against a handler that calls `sys.exit()` or raises KeyboardInterrupt itself, which is just a failure."""
        return self.stopping and is_a(error, SystemExit, KeyboardInterrupt)

    def run(self, handler: Handler, wake_up: WakeUp) -> None:
        try:
            if self.stopping:
                self.wake_up_sender.publish([wake_up])
            elif handler.is_async:
                self.pump(handler).wake(wake_up)
            else:
                with self.watchdog.minding_this_thread():
                    take_turn(self, handler, wake_up)
            self.wake_up_sender.flush()  # what the turn created is in the broker before this process takes other work
        except exc.SQLAlchemyError as error:
            if not is_outage(error):
                raise
            log.warning("The %s waits for the database: %s", handler, brief(error))

    def claimer(self, handler: Handler) -> Claimer:
        with self._making:
            return self._claimers.get(handler) or self._claimers.setdefault(handler, Claimer(self, handler))

    def pump(self, handler: Handler) -> AsyncRunner:
        with self._making:
            return self._pumps.get(handler) or self._pumps.setdefault(handler, AsyncRunner(self, handler))

    @property
    def loop(self) -> Loop:
        with self._making:
            if self.started_loop is None:
                self.started_loop = Loop(self.database, self.runtime.settings.async_connections, self.activity)
            return self.started_loop

    def new_transaction(self, attempt: Attempt) -> Unit:
        if attempt.is_async:
            return Unit(self.runtime.sessions, self.loop.engine, self.loop.share_for(attempt))
        return Unit(self.runtime.sessions)

    def answer(self, wake_up: WakeUp) -> None:
        with self.database.transaction() as connection:
            wake_ups.answer(connection, wake_up)

    def persistently(self, work: Callable[[Connection], T]) -> T:
        """Ride out an outage, so that work which is done is not done again."""
        began = time.monotonic()
        while True:
            try:
                with self.database.transaction() as connection:
                    return work(connection)
            except exc.SQLAlchemyError as error:
                waited = time.monotonic() - began
                if not is_outage(error) or (self.stopping and waited > _PATIENCE_WHILE_STOPPING):
                    raise
                time.sleep(min(0.05 + waited / 4, 0.5))

    def await_others(self) -> None:
        """Before a suspect starts: let the calls that are under way end, if they are quick."""
        deadline = time.monotonic() + _WAIT_FOR_OTHERS
        while time.monotonic() < deadline and not all(each.is_spent for each in self.watchdog.slices.copy()):
            time.sleep(0.005)

    def close(self, done: Slice) -> None:
        try:
            done.record(giving_back=True)
        finally:
            self._forget(done)
            if done.unaccounted:
                self.abandon(done)
        self.claimer(done.handler).learn(done)

    def abandon(self, doubtful: Slice) -> None:
        """Release, as soon as the database allows, whatever a claim may still hold."""
        self._forget(doubtful)
        self._stray_claims_due = 0.0
        self._bookkeeper.poke()

    def _forget(self, over: Slice) -> None:
        self.watchdog.slices.discard(over)
        if over.holds_suspect:
            over.holds_suspect = False
            self.quarantine.leave()

    def _keep_books(self) -> float:
        began, connected_since = time.monotonic(), self.heartbeat.connected_since
        if self._claimers and (began >= self._stray_claims_due or connected_since != self._checked_connection):
            self._stray_claims_due, self._checked_connection = math.inf, connected_since
            try:
                self._free_stray_claims()
            except BaseException:
                self._stray_claims_due = 0.0
                raise
            self._stray_claims_due = min(self._stray_claims_due, time.monotonic() + pause_after_scan(began))
        return self.reporter.store_sums()

    def _free_stray_claims(self) -> None:
        """Claims in this process's name that it is not working on: a commit was in doubt, or a backup was restored."""
        with self.database.transaction(writes=False) as connection:
            stored = processes.claims_of(connection, self.process.id)
        # Read second: a slice is watched from before its claim until after its record.
        live = {each.held.token for each in self.watchdog.slices.copy()}
        for held in stored:
            if held.token not in live:
                with self.database.transaction() as connection:
                    settling.give_back_all(connection, held)

    def _cut_connections(self) -> None:
        """Those in the pools too: a handler would wait on one until its time limit."""
        self.runtime.sessions.engine.dispose()
        if self.started_loop:
            self.started_loop.drop_connections()
        for each in self.watchdog.slices.copy():
            for attempt in each.running.copy():
                if (unit := attempt.unit) and unit.connection:
                    unit.connection.cut()

    def stop(self) -> None:
        """Finish what is running, and give back the rest."""
        self.told_to_stop = True
        for pump in list(self._pumps.values()):
            pump.background.poke()
            while not pump.idle.wait(0.2) and not self.preemption.aborted:
                pass
            pump.background.stop()
        self.watchdog.stop()
        self._bookkeeper.stop()
        with suppress(exc.SQLAlchemyError, TimeoutError):
            self._keep_books()
            self.wake_up_sender.flush()
            if not self.watchdog.slices:  # otherwise its silence tells a worker to rescue them
                self.heartbeat.leave()
            if self.started_loop:
                self.started_loop.close()
