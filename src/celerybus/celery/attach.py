"""Attaches a bus to a Celery app, leaving the application's tasks, queues, routes and schedule as they are."""

from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from celery import signals

from celerybus import frameworks
from celerybus.celery.connection import Connection
from celerybus.celery.pool import Parent, modules_being_imported
from celerybus.celery.queues import queue_named
from celerybus.model.errors import BusError
from celerybus.model.priorities import LEVELS
from celerybus.runtime import Runtime

if TYPE_CHECKING:
    from celerybus.celery.tasks import Tasks

_STOCK_SCHEDULER = "celery.beat:PersistentScheduler"

attachments: "WeakSet[Attachment]" = WeakSet()


class Attachment:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.app = runtime, runtime.app
        self._tasks: Tasks | None = None
        self.modules = modules_being_imported()
        if getattr(self.app, "celerybus", None) is not None:
            raise BusError("This Celery app already has a Bus.")
        self.app.amqp.Connection = Connection
        self.app.on_after_configure.connect(self._choose_scheduler)
        if self.app.configured:
            self._choose_scheduler()
        signals.import_modules.connect(self._on_start, sender=self.app)
        signals.beat_init.connect(self._on_beat)
        attachments.add(self)
        frameworks.register_check()

    def _choose_scheduler(self, **_: object) -> None:
        if self.app.conf.beat_scheduler == _STOCK_SCHEDULER:
            self.app.conf.beat_scheduler = "celerybus.celery.beat:scheduler"

    def _on_start(self, **_: object) -> None:
        """In a worker or a beat, as it imports the application's tasks."""
        from celerybus.celery.tasks import Tasks
        from celerybus.celery.worker import add_steps

        if self._tasks is not None:
            return
        try:
            for name in self.app.loader.default_modules:  # `imports` may hold handlers too
                self.app.loader.import_task_module(name)
            self._runtime.discover()
            self._runtime.database  # noqa: B018 - its URL is checked now
        except BusError as error:
            if error.__cause__ is not None:
                raise  # the application's own traceback is wanted
            raise SystemExit(f"celerybus: {error}") from None
        for level in LEVELS:
            self.app.amqp.queues.select_add(queue_named(self.app, level.queue))
        self._tasks = Tasks(self._runtime)
        self._tasks.register()
        add_steps(self._runtime, self._tasks, self.modules)

    def join(self, parent: Parent) -> bool:
        """In a spawned pool process. Returns whether this is the bus of its worker."""
        self.app.loader.import_default_modules()
        assert self._tasks is not None
        self._runtime.discover()
        if parent.handlers and not any(self._runtime.handlers.get(*each) for each in parent.handlers):
            return False
        self._tasks.register(in_every_app=True)
        self._tasks.serve(parent)
        return True

    def _on_beat(self, sender: Any, **_: object) -> None:
        # For `worker -B` the worker makes the ticks, since a beat that it spawns has no bus.
        if sender.app is self.app and not (self._tasks and self._tasks.parent):
            try:
                self._runtime.record_or_explain(waiting=True)
                # A beat that is a child process runs these, but no `atexit` function.
                Finalize(None, self._runtime.start_ticking(), exitpriority=0)
            except BusError as error:
                raise SystemExit(f"celerybus: {error}") from None  # Celery would log anything less, and go on
