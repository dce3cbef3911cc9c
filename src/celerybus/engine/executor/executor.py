"""Puts together the parts of a process that run handlers, and starts and stops them."""

import threading
import time
from contextlib import suppress

from sqlalchemy import exc

from celerybus.engine.activity import Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import BackgroundLoop, log
from celerybus.engine.executor.async_steps import StepsOnLoop
from celerybus.engine.executor.background_recorder import BackgroundRecorder
from celerybus.engine.executor.calls import BATCHES_AT_ONCE, CALLS_AT_ONCE, Calls, LoopCalls
from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.concurrent_runner import ConcurrentRunner
from celerybus.engine.executor.event_loop import EventLoop
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.open_slices import OpenSlices, StrayClaims
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.recorder import GATHER_ENDINGS
from celerybus.engine.executor.sizing import ClaimSizer
from celerybus.engine.executor.slice import HandlerState, Slice
from celerybus.engine.executor.stuck_calls import StuckCalls
from celerybus.engine.executor.sync_runner import SyncRunner
from celerybus.engine.executor.thread_calls import ThreadCalls
from celerybus.engine.executor.thread_connections import ThreadConnections
from celerybus.engine.executor.wait_shares import WaitShares
from celerybus.engine.executor.watchdog import Watchdog
from celerybus.engine.handler import Handler
from celerybus.engine.heartbeat import Heartbeat, this_process
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.reporting import Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.store.database import Database
from celerybus.store.outages import brief, is_outage
from celerybus.store.tables import Kind
from celerybus.store.wake_ups import WakeUp
from celerybus.transactions.base import HandlerTransactions

_PATIENCE_AT_EXIT = 3.0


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
        threads: int = 1,
        thread_connections: int = 1,
        parent_id: int | None = None,
        activity: Activity | None = None,
        is_replaceable: bool = False,
    ) -> None:
        """A replaceable process is a pool's child: its supervisor may kill it, and Celery then starts another.

        `threads` is for handlers that do not say how many they want.
        """
        self._threads = threads
        self._database, self._sender, self._preemption, self._reporter = database, sender, preemption, reporter
        self._process = process = this_process("child", parent_id=parent_id)
        self.activity = activity = activity or Activity.private()
        activity.open(process.id)
        of_threads = ThreadConnections(thread_connections, has_one_writer=database.has_one_writer)
        self.host = ProcessHost(
            transactions, preemption, lambda: EventLoop(database, async_connections, activity), of_threads
        )
        quarantine = Quarantine(has_process_to_spare=is_replaceable, count_held=activity.count_held_tasks)
        self._slices = slices = OpenSlices(quarantine)
        self.recorder = BackgroundRecorder(database, process.id, slices, sender, reporter)
        stuck = StuckCalls(slices, self.recorder, self.host, activity, is_replaceable=is_replaceable)
        stuck.on_thread_lost = self._replace_thread
        self._watchdog = Watchdog(slices, self.recorder, self.host, activity, stuck)
        self._wait_shares = WaitShares(database)
        self._strays = StrayClaims(database, process.id, slices)
        self._heartbeat = Heartbeat(
            database, process, on_silence=self._cut_connections, on_return=self._look_for_strays
        )
        self._upkeep = BackgroundLoop("upkeep of a pool process", self._keep_up)
        slices.on_abandoned = self._look_for_strays
        self._runners: dict[Handler, SyncRunner | ConcurrentRunner] = {}
        self._async_steps: list[StepsOnLoop] = []
        self._making = threading.Lock()

    def start(self, *, names_connections: bool = True) -> "Executor":
        if names_connections:
            self._database.introduce(self._process.id)
        self._heartbeat.background.start()
        self._watchdog.start()
        self.recorder.background.start()
        self._upkeep.start()
        return self

    def run(self, handler: Handler, wake_up: WakeUp) -> None:
        """The body of a handler's Celery task."""
        try:
            if self.host.stopping:
                self._sender.publish([wake_up])
            elif isinstance(runner := self.runner(handler), ConcurrentRunner):
                runner.wake(wake_up)
            else:
                with self._watchdog.minding_this_thread():
                    runner.wake(wake_up)
            self._sender.flush()  # the work that handlers added is in the broker before this process takes other work
        except exc.SQLAlchemyError as error:
            if not is_outage(error):
                raise
            log.warning("The %s waits for the database: %s", handler, brief(error))

    def runner(self, handler: Handler) -> SyncRunner | ConcurrentRunner:
        with self._making:
            return self._runners.get(handler) or self._runners.setdefault(handler, self._new_runner(handler))

    def _new_runner(self, handler: Handler) -> SyncRunner | ConcurrentRunner:
        sender, preemption, calls = self._sender, self._preemption, self._calls_side_by_side(handler)
        handler_state = HandlerState(ClaimSizer(handler.flow), side_by_side=calls is not None)
        if handler.kind is Kind.SUBSCRIBER:  # the others' successes have more to record than a duration
            handler_state.successes = self.activity.successes
        # A run is claimed anew after its async steps on the event loop, which would count against a rate limit.
        if handler.kind is Kind.WORKFLOW and not handler.flow.has_rate:
            handler_state.async_steps = steps = StepsOnLoop(self.host, self._database, self._slices, self.recorder)
            self._async_steps.append(steps)
        claimer = Claimer(
            handler,
            self.host,
            self._database,
            self._slices,
            sender,
            preemption,
            self._heartbeat.fresh_id,
            handler_state,
        )
        if calls is None:
            return SyncRunner(claimer, self.recorder, self.activity, preemption, self._wait_shares)
        self._wait_shares.runs_side_by_side(handler.id)
        return ConcurrentRunner(calls, claimer, self.recorder, self.host, sender, preemption, self._slices.quarantine)

    def _calls_side_by_side(self, handler: Handler) -> Calls | None:
        flow, quarantine = handler.flow, self._slices.quarantine
        if handler.is_async:
            limit = flow.concurrency or (BATCHES_AT_ONCE if flow.batch_size else CALLS_AT_ONCE)
            return LoopCalls(self.host, quarantine, limit)
        if (threads := handler.threads(self._threads)) > 1:
            return ThreadCalls(self.host, quarantine, threads, self.activity, str(handler))
        return None

    def _replace_thread(self, of: Slice, stuck: Attempt) -> None:
        runner = self._runners.get(of.handler)
        if isinstance(runner, ConcurrentRunner) and isinstance(runner.calls, ThreadCalls):
            runner.calls.give_up(stuck)

    def _look_for_strays(self) -> None:
        self._strays.suspect()
        self._upkeep.poke()

    def _keep_up(self) -> float:
        if self.host.started_loop:
            self.host.started_loop.drop_idle_connections()
        if self._runners:
            self._strays.free_if_due()
        with self.recorder.connection_lock:
            self._wait_shares.store_changes()
            return self._reporter.store_sums()

    def _cut_connections(self) -> None:
        """The server has stopped answering on them, and a handler would wait on one until its time limit."""
        self.host.drop_connections()
        self._database.cut_new_connections()
        for _, attempt in self._slices.running():
            if transaction := attempt.transaction:
                transaction.cut()

    def _has_work_in_background(self) -> bool:
        return any(each.running for each in self._async_steps) or self.recorder.has_slices

    def _require_database(self) -> None:
        """An exiting process may itself have left SQLite locked, and all others would wait as long as it does."""
        with self._database.transaction(patience=_PATIENCE_AT_EXIT):
            pass

    def stop(self) -> None:
        """Finish what is running, and give back the rest."""
        self.host.told_to_stop = True
        for runner in list(self._runners.values()):
            if isinstance(runner, ConcurrentRunner):
                runner.background.poke()
                while not runner.idle.wait(0.2) and not self._preemption.aborted:
                    pass
                runner.background.stop()
        while self._has_work_in_background() and not self._preemption.aborted:
            time.sleep(GATHER_ENDINGS)
        self.recorder.background.stop()
        self._watchdog.stop()
        self._upkeep.stop()
        with suppress(exc.SQLAlchemyError, TimeoutError):
            self._require_database()
            self._keep_up()
            self._sender.flush()
            if not self._slices:  # otherwise its silence tells a worker to rescue them
                self._heartbeat.leave()
            if self.host.started_loop:
                self.host.started_loop.close()
