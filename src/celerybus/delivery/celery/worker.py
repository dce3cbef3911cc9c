"""The steps that a Celery worker gains."""

import gc
import os
from typing import Any

from celery import bootsteps, signals

from celerybus.delivery.celery.publisher import Listener, Publisher
from celerybus.delivery.celery.reception import Reception
from celerybus.delivery.celery.room import LOOK_PERIOD, Room
from celerybus.delivery.celery.tasks import Tasks
from celerybus.delivery.dispatcher import Dispatcher
from celerybus.delivery.fanner import Fanner
from celerybus.delivery.presence import Presence, this_process
from celerybus.delivery.routine import Routine
from celerybus.delivery.runtime import Runtime
from celerybus.delivery.sweeper import Sweeper
from celerybus.errors import BusError


def is_default(conf: Any, setting: str) -> bool:
    """Whether the application has left a setting alone. The last map holds Celery's defaults."""
    given = (str(key).lower() for layer in conf.maps[:-1] for key in layer)
    return not any(key.endswith(setting) for key in given)


def add_steps(runtime: Runtime, tasks: Tasks) -> None:
    bound = {"runtime": runtime, "tasks": tasks}
    runtime.app.steps["worker"].add(type("BusWorker", (WorkerStep,), bound))
    runtime.app.steps["consumer"].add(type("BusConsumer", (ConsumerStep,), bound))


class WorkerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    # Both fork, which is safest before our threads run.
    requires = ("celery.worker.components:Pool", "celery.worker.components:Beat")
    runtime: Runtime
    tasks: Tasks

    def __init__(self, worker: Any, **options: object) -> None:
        """Runs before the pool forks, so that its children inherit the ids and the bell."""
        super().__init__(worker, **options)
        runtime, conf = self.runtime, self.runtime.app.conf
        if getattr(worker.pool_cls, "is_green", False):
            raise SystemExit("celerybus runs on the prefork, threads and solo pools. For much I/O, use `async def`.")
        # A prefetched wake-up would start ahead of a more urgent one that comes later.
        if is_default(conf, "prefetch_multiplier") and worker.prefetch_multiplier == conf.worker_prefetch_multiplier:
            worker.prefetch_multiplier = 1
        if is_default(conf, "broker_connection_max_retries"):
            conf.broker_connection_max_retries = None
        try:
            runtime.record_or_explain(waiting=True)
            _ = runtime.sessions, runtime.bell
        except BusError as error:
            raise SystemExit(f"celerybus: {error}") from None
        runtime.sessions.engine.dispose()

        process = this_process("worker", queues=",".join(runtime.app.amqp.queues.consume_from))
        self.tasks.worker_id, self.tasks.worker_pid = process.id, os.getpid()
        self._presence = Presence(runtime.database, process)
        self._routines: list[Routine] = []
        signals.worker_shutting_down.connect(self._on_signal)
        signals.worker_process_shutdown.connect(self.tasks.stop_executor)
        signals.worker_shutdown.connect(self.tasks.stop_executor)
        # What is loaded by now stays, so later collections need not walk it, nor copy it into each child.
        gc.collect()
        gc.freeze()

    def start(self, worker: Any) -> None:
        fanner = Fanner(self.runtime)
        dispatcher = Dispatcher(self.runtime, fanner.announce)
        # The most urgent work is in the broker before the first message is taken.
        fanner.backlog.step()
        dispatcher.routine.step()
        self._routines = [
            self._presence.routine.start(),
            fanner.prompt.start(),
            fanner.backlog.start(),
            dispatcher.routine.start(),
            Sweeper(self.runtime, self._presence).routine.start(),
            Routine("listener", Listener(self.runtime.app, fanner.announce).listen).start(),
        ]

    def _on_signal(self, **_: object) -> None:
        self.runtime.bell.stop()

    def close(self, worker: Any) -> None:
        self.runtime.bell.stop()

    def stop(self, worker: Any) -> None:
        for routine in self._routines:
            routine.ask_to_stop()
        for routine in self._routines:
            routine.stop()
        self._presence.leave()

    terminate = stop


class ConsumerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Started and stopped with each connection to the broker."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    runtime: Runtime

    def __init__(self, consumer: Any, **options: object) -> None:
        super().__init__(consumer, **options)
        self._room = Room(consumer)
        consumer.strategies = self._reception = Reception(Publisher(self.runtime.app), self._room)
        self._looking: Any = None

    def start(self, consumer: Any) -> None:
        self._reception.routine.start()
        self._looking = consumer.timer.call_repeatedly(LOOK_PERIOD, self._room.look)

    def stop(self, consumer: Any) -> None:
        if self._looking is not None:
            self._looking.cancel()

    shutdown = stop
