"""Puts together the parts of a process that run handlers, and starts and stops them."""

import threading
from contextlib import suppress

from sqlalchemy import exc

from celerybus.engine.activity import Activity
from celerybus.engine.background import BackgroundLoop, log
from celerybus.engine.executor.async_runner import AsyncRunner
from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.event_loop import EventLoop
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.open_slices import OpenSlices, StrayClaims
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.recorder import Recorder
from celerybus.engine.executor.sync_runner import SyncRunner
from celerybus.engine.executor.watchdog import Watchdog
from celerybus.engine.handler import Handler
from celerybus.engine.heartbeat import Heartbeat, this_process
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.reporting import Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.store.database import Database
from celerybus.store.outages import brief, is_outage
from celerybus.store.wake_ups import WakeUp
from celerybus.transactions.base import HandlerTransactions


class Executor:
    def __init__(
        self,
        database: Database,
        transactions: HandlerTransactions,
        sender: WakeUpSender,
        preemption: PreemptionFlags,
        reporter: Reporter,
        *,
        async_connections: int,
        parent_id: int | None = None,
        activity: Activity | None = None,
        is_replaceable: bool = False,
    ) -> None:
        """A replaceable process is a pool's child: its supervisor may kill it, and Celery then starts another."""
        self._database, self._sender, self._preemption, self._reporter = database, sender, preemption, reporter
        self._process = process = this_process("child", parent_id=parent_id)
        self.activity = activity = activity or Activity.private()
        activity.open(process.id)
        self.host = ProcessHost(transactions, preemption, lambda: EventLoop(database, async_connections, activity))
        self._slices = slices = OpenSlices(Quarantine(has_process_to_spare=is_replaceable))
        self.recorder = Recorder(database, process.id, slices, sender, reporter)
        self._watchdog = Watchdog(slices, self.recorder, self.host, activity, is_replaceable=is_replaceable)
        self._strays = StrayClaims(database, process.id, slices)
        self._heartbeat = Heartbeat(
            database, process, on_silence=self._cut_connections, on_return=self._look_for_strays
        )
        self._upkeep = BackgroundLoop("upkeep of a pool process", self._keep_up)
        slices.on_abandoned = self._look_for_strays
        self._runners: dict[Handler, SyncRunner | AsyncRunner] = {}
        self._making = threading.Lock()

    def start(self) -> "Executor":
        self._database.introduce(self._process.id)
        self._heartbeat.background.start()
        self._watchdog.start()
        self._upkeep.start()
        return self

    def run(self, handler: Handler, wake_up: WakeUp) -> None:
        """The body of a handler's Celery task."""
        try:
            if self.host.stopping:
                self._sender.publish([wake_up])
            elif handler.is_async:
                self.runner(handler).wake(wake_up)
            else:
                with self._watchdog.minding_this_thread():
                    self.runner(handler).wake(wake_up)
            self._sender.flush()  # the work that handlers added is in the broker before this process takes other work
        except exc.SQLAlchemyError as error:
            if not is_outage(error):
                raise
            log.warning("The %s waits for the database: %s", handler, brief(error))

    def runner(self, handler: Handler) -> SyncRunner | AsyncRunner:
        with self._making:
            return self._runners.get(handler) or self._runners.setdefault(handler, self._new_runner(handler))

    def _new_runner(self, handler: Handler) -> SyncRunner | AsyncRunner:
        sender, preemption = self._sender, self._preemption
        claimer = Claimer(
            handler, self.host, self._database, self._slices, sender, preemption, self._heartbeat.fresh_id
        )
        if handler.is_async:
            return AsyncRunner(claimer, self.recorder, self.host, sender, preemption, self._slices.quarantine)
        return SyncRunner(claimer, self.recorder, self.activity, preemption)

    def _look_for_strays(self) -> None:
        self._strays.suspect()
        self._upkeep.poke()

    def _keep_up(self) -> float:
        if self._runners:
            self._strays.free_if_due()
        if self.host.started_loop:
            self.host.started_loop.drop_idle_connections()
        return self._reporter.store_sums()

    def _cut_connections(self) -> None:
        """The server has stopped answering on them, and a handler would wait on one until its time limit."""
        self.host.drop_connections()
        for _, attempt in self._slices.running():
            if transaction := attempt.transaction:
                transaction.cut()

    def stop(self) -> None:
        """Finish what is running, and give back the rest."""
        self.host.told_to_stop = True
        for runner in list(self._runners.values()):
            if isinstance(runner, AsyncRunner):
                runner.background.poke()
                while not runner.idle.wait(0.2) and not self._preemption.aborted:
                    pass
                runner.background.stop()
        self._watchdog.stop()
        self._upkeep.stop()
        with suppress(exc.SQLAlchemyError, TimeoutError):
            self._keep_up()
            self._sender.flush()
            if not self._slices:  # otherwise its silence tells a worker to rescue them
                self._heartbeat.leave()
            if self.host.started_loop:
                self.host.started_loop.close()
