"""The steps that a Celery worker gains."""

import gc
import os
from contextlib import ExitStack, suppress
from typing import Any

import click
from celery import bootsteps, signals
from click.core import ParameterSource
from sqlalchemy import exc

from celerybus.celery import pool, time_limits
from celerybus.celery.forwarder import WakeUpForwarder
from celerybus.celery.publisher import Listener, Publisher
from celerybus.celery.spare_processes import LOOK_PERIOD, SpareProcesses
from celerybus.celery.tasks import Tasks
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.coordinator import sidecar
from celerybus.engine.coordinator.dispatcher import Dispatcher
from celerybus.engine.coordinator.fan_out import FanOut
from celerybus.engine.coordinator.rescuer import Rescuer
from celerybus.engine.coordinator.supervisor import Supervisor
from celerybus.engine.coordinator.upkeep import Pruner, Subscriptions
from celerybus.engine.executor.thread_calls import ROOM_FOR_STUCK
from celerybus.engine.heartbeat import Heartbeat, this_process
from celerybus.model.errors import BusError
from celerybus.runtime import Runtime
from celerybus.store import expiry
from celerybus.store.indexing import Indexer

_TIME_TO_SPAWN = 60.0  # such a process imports the whole application before it reports


def is_default(conf: Any, setting: str) -> bool:
    """Whether the application has left a setting alone. The last map holds Celery's defaults."""
    given = (str(key).lower() for layer in conf.maps[:-1] for key in layer)
    return not any(key.endswith(setting) for key in given)


def _is_given_as_flag(option: str) -> bool:
    command = click.get_current_context(silent=True)
    return command is not None and command.get_parameter_source(option) not in (None, ParameterSource.DEFAULT)


def add_steps(runtime: Runtime, tasks: Tasks, modules: list[str]) -> None:
    bound = {"runtime": runtime, "tasks": tasks, "modules": modules}
    runtime.app.steps["worker"].add(type("BusWorker", (WorkerStep,), bound))
    runtime.app.steps["consumer"].add(type("BusConsumer", (ConsumerStep,), bound))


class WorkerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    # These two steps fork, which is safest before our threads have started.
    requires = ("celery.worker.components:Pool", "celery.worker.components:Beat")
    runtime: Runtime
    tasks: Tasks
    modules: list[str]  # importing these makes the bus

    def __init__(self, worker: Any, beat: bool = False, **options: object) -> None:
        """Runs before the pool starts, so that its processes get the ids and the shared memory."""
        super().__init__(worker, **options)
        runtime = self.runtime
        if getattr(worker.pool_cls, "is_green", False):
            raise SystemExit("celerybus runs on the prefork, threads and solo pools. For much I/O, use `async def`.")
        self._choose_defaults(worker)
        try:
            runtime.discover()  # again, for handlers in modules that Celery has imported since
            self.tasks.register()
            runtime.record_or_explain(waiting=True)
            _ = runtime.sessions
        except BusError as error:
            raise SystemExit(f"celerybus: {error}") from None
        runtime.sessions.engine.dispose()
        time_limits.exempt_handlers(worker)

        process = this_process("worker", queues=",".join(runtime.app.amqp.queues.consume_from))
        self._handlers, self._ticks = list(runtime.handlers), beat
        most = max(worker.concurrency, getattr(worker, "max_concurrency", None) or 0)
        counts = (handler.threads(runtime.settings.threads) for handler in self._handlers)
        threads = ROOM_FOR_STUCK * sum(count for count in counts if count > 1)
        self._memory = pool.share_memory(worker, len(self._handlers), most=most, threads=threads)
        self._publish_ids()
        parent = pool.Parent(process.id, os.getpid(), [(each.kind, each.name) for each in self._handlers], self._memory)
        self.tasks.serve(parent)
        if pool.is_prefork(worker) and self._memory.layout.path is not None:
            pool.prepare_spawning(runtime.app, parent, self.modules)
            if is_default(runtime.app.conf, "proc_alive_timeout"):
                runtime.app.conf.worker_proc_alive_timeout = _TIME_TO_SPAWN

        self._heartbeat = Heartbeat(runtime.database, process)
        self._until_stop, self._until_exit = ExitStack(), ExitStack()
        self._until_exit.callback(self._memory.remove)
        signals.worker_shutting_down.connect(self._on_signal)
        signals.worker_shutdown.connect(self._on_exit)
        # What is loaded by now stays, so later collections need not walk it, nor copy it into each child.
        gc.collect()
        gc.freeze()

    def _choose_defaults(self, worker: Any) -> None:
        conf = self.runtime.app.conf
        # A prefetched wake-up would start ahead of a more urgent one that comes later.
        as_configured = worker.prefetch_multiplier == conf.worker_prefetch_multiplier
        if is_default(conf, "prefetch_multiplier") and as_configured and not _is_given_as_flag("prefetch_multiplier"):
            worker.prefetch_multiplier = 1
        if is_default(conf, "broker_connection_max_retries"):
            conf.broker_connection_max_retries = None

    def _on_subscriptions_checked(self, complete: bool) -> None:
        if not complete:
            self.runtime.record()
        self._publish_ids()
        self.runtime.wake_up_sender.forget_names()  # a deploy may have renamed some

    def _publish_ids(self) -> None:
        if (ids := [handler.id for handler in self._handlers]) != self._memory.ids:
            self._memory.publish_ids(ids)
        self._memory.keep()

    def start(self, worker: Any) -> None:
        runtime = self.runtime
        database, sender, retention = runtime.database, runtime.wake_up_sender, runtime.settings.retention
        self._start_supervision(worker)
        fan_out = FanOut(database, sender, runtime.preemption, runtime.handlers)
        dispatcher = Dispatcher(database, sender, runtime.handlers, fan_out.announce)
        # The most urgent work is in the broker before the first message is taken.
        fan_out.backlog.step()
        dispatcher.background.step()
        _run_until(
            self._until_stop,
            fan_out.prompt,
            fan_out.backlog,
            dispatcher.background,
            dispatcher.sorter.background,
            Subscriptions(database, runtime.handlers, retention, self._on_subscriptions_checked).background,
            Pruner(database, retention).background,
            BackgroundLoop("expiry", lambda: 0.1 if expiry.expire(database) else expiry.PERIOD),
            BackgroundLoop("listener", Listener(runtime.app, fan_out.announce).listen),
            BackgroundLoop("search index", Indexer(runtime.database).step),
        )
        if self._ticks:
            self._until_stop.callback(runtime.start_ticking())

    def _start_supervision(self, worker: Any) -> None:
        """Supervision lasts until the worker exits: the pool stops after this step, and a handler may hang then."""
        runtime = self.runtime
        rescuer = Rescuer(runtime.database, runtime.handlers, runtime.reporter(), self._heartbeat, self._memory)

        def leave() -> None:
            with suppress(exc.SQLAlchemyError):
                if self._heartbeat.is_fresh:
                    rescuer.rescue_dead()
            self._heartbeat.leave()

        self._until_exit.callback(leave)
        _run_until(self._until_exit, self._heartbeat.background, rescuer.background)
        if pool.is_prefork(worker):
            _run_until(self._until_exit, BackgroundLoop("supervisor", Supervisor(self._memory, replaceable=True).look))
        else:
            watcher = sidecar.start(self.runtime.database, self._memory, self._heartbeat.process.id)
            self._until_exit.callback(watcher.wait)
            self._until_exit.callback(watcher.kill)

    def _on_signal(self, **_: object) -> None:
        self.runtime.preemption.stop()

    def close(self, worker: Any) -> None:
        self.runtime.preemption.stop()

    def stop(self, worker: Any) -> None:
        self._until_stop.close()

    def terminate(self, worker: Any) -> None:
        self._until_stop.close()
        self._until_exit.close()

    def _on_exit(self, **_: object) -> None:
        with self._until_exit:
            self.tasks.stop_executor()


def _run_until(end: ExitStack, *routines: BackgroundLoop) -> None:
    for background in routines:
        end.callback(background.start().stop)
    for background in routines:
        end.callback(background.ask_to_stop)  # all are asked before any is waited for


class ConsumerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Started and stopped with each connection to the broker."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    runtime: Runtime
    tasks: Tasks

    def __init__(self, consumer: Any, **options: object) -> None:
        super().__init__(consumer, **options)
        self._spares = SpareProcesses(consumer, self.runtime.preemption, self.tasks.count_held)
        self._forwarder = WakeUpForwarder(Publisher(self.runtime.app), self._spares, self.runtime.handlers)
        consumer.strategies = self._forwarder
        self._looking: Any = None

    def start(self, consumer: Any) -> None:
        self._forwarder.background.start()
        self._looking = consumer.timer.call_repeatedly(LOOK_PERIOD, self._spares.look)

    def stop(self, consumer: Any) -> None:
        if self._looking is not None:
            self._looking.cancel()

    shutdown = stop
