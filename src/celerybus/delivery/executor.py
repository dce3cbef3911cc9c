"""The part of a process that runs handlers."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from sqlalchemy import Connection, exc

from celerybus.delivery.attempt import Attempt
from celerybus.delivery.claimer import Claimer
from celerybus.delivery.handler import Handler
from celerybus.delivery.loop import Loop
from celerybus.delivery.presence import Presence, this_process
from celerybus.delivery.pump import Pump
from celerybus.delivery.reporting import Reporter
from celerybus.delivery.routine import Routine, log
from celerybus.delivery.slice import Slice
from celerybus.delivery.turn import take_turn
from celerybus.delivery.unit import Unit
from celerybus.delivery.watchdog import Watchdog
from celerybus.store import settling, wake_ups
from celerybus.store.database import brief, is_outage
from celerybus.store.wake_ups import WakeUp

if TYPE_CHECKING:
    from celerybus.delivery.runtime import Runtime

T = TypeVar("T")

_PATIENCE_WHILE_STOPPING = 10.0


class Executor:
    def __init__(self, runtime: "Runtime", *, parent_id: int | None = None, is_replaceable: bool = False) -> None:
        """A replaceable process is a pool's child, which Celery starts again if it ends."""
        self.runtime = runtime
        self.database, self.waker, self.bell = runtime.database, runtime.waker, runtime.bell
        self.is_replaceable = is_replaceable
        self.process = this_process("child", parent_id=parent_id)
        self.presence = Presence(self.database, self.process, self._cut_connections)
        self.reporter = Reporter(self.database, runtime.failure_hooks)
        self.watchdog = Watchdog(self)
        self.suspect = threading.Lock()  # held while a delivery that may kill the process runs
        self.told_to_stop = False
        self._claimers: dict[Handler, Claimer] = {}
        self._pumps: dict[Handler, Pump] = {}
        self._loop: Loop | None = None
        self._abandoned: list[settling.Held] = []
        self._making = threading.RLock()
        self._bookkeeper = Routine("bookkeeper", self._keep_books)

    def start(self) -> "Executor":
        self.database.introduce(self.process.id)
        self.presence.routine.start()
        self._bookkeeper.start()
        return self

    @property
    def stopping(self) -> bool:
        return self.told_to_stop or self.bell.stopping

    def run(self, handler: Handler, wake_up: WakeUp) -> None:
        try:
            if self.stopping:
                self.waker.publish([wake_up])
            elif handler.is_async:
                self.pump(handler).wake(wake_up)
            else:
                with self.watchdog.minding_this_thread():
                    take_turn(self, handler, wake_up)
            self.waker.flush()  # what the turn created is in the broker before this process takes other work
        except exc.SQLAlchemyError as error:
            if not is_outage(error):
                raise
            log.warning("The %s waits for the database: %s", handler, brief(error))

    def claimer(self, handler: Handler) -> Claimer:
        with self._making:
            return self._claimers.get(handler) or self._claimers.setdefault(handler, Claimer(self, handler))

    def pump(self, handler: Handler) -> Pump:
        with self._making:
            return self._pumps.get(handler) or self._pumps.setdefault(handler, Pump(self, handler))

    @property
    def loop(self) -> Loop:
        with self._making:
            self._loop = self._loop or Loop(self.database, self.runtime.settings.async_connections)
            return self._loop

    def new_unit(self, attempt: Attempt) -> Unit:
        if attempt.is_async:
            return Unit(self.runtime.sessions, self.loop.engine, self.loop.shares[attempt.slice.handler.id])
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
        self._abandoned.append(doubtful.held)
        self._bookkeeper.poke()

    def _forget(self, over: Slice) -> None:
        self.watchdog.slices.discard(over)
        if over.holds_suspect:
            over.holds_suspect = False
            self.suspect.release()

    def _keep_books(self) -> float:
        while self._abandoned:
            with self.database.transaction() as connection:
                settling.give_back_all(connection, self._abandoned[0])
            del self._abandoned[0]
        return self.reporter.store_sums()

    def _cut_connections(self) -> None:
        """Those in the pools too: a handler would wait on one until its time limit."""
        self.runtime.sessions.engine.dispose()
        if self._loop:
            self._loop.drop_connections()
        for each in self.watchdog.slices.copy():
            for attempt in each.running.copy():
                if (unit := attempt.unit) and unit.connection:
                    unit.connection.cut()

    def stop(self) -> None:
        """Finish what is running, and give back the rest."""
        self.told_to_stop = True
        for pump in list(self._pumps.values()):
            pump.routine.poke()
            while not pump.idle.wait(0.2) and not self.bell.aborted:
                pass
            pump.routine.stop()
        self.watchdog.stop()
        self._bookkeeper.stop()
        with suppress(exc.SQLAlchemyError, TimeoutError):
            self._keep_books()
            self.waker.flush()
            if not self.watchdog.slices:  # otherwise its silence tells the sweeper to rescue them
                self.presence.leave()
            if self._loop:
                self._loop.close()
