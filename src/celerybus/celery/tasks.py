"""Each handler's Celery task, and the executor that those tasks share in a process."""

import os
import signal
import threading
import warnings
from contextlib import suppress
from typing import Any

from celery import Task, shared_task, signals
from celery.exceptions import DuplicateTaskNameWarning
from celery.utils.log import current_process_index
from celery.worker.request import Request
from sqlalchemy import QueuePool

from celerybus.celery.pool import Parent
from celerybus.celery.queues import TASK_PREFIX, task_name
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.executor import Executor
from celerybus.engine.handler import Handler
from celerybus.runtime import Runtime
from celerybus.store.wake_ups import Lane, WakeUp


class Tasks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.parent: Parent | None = None
        self._ids_version = 0.0
        self._other_tasks: set[str] = set()  # the application's own that are running
        self._executors: dict[int, Executor] = {}  # by process id
        self._starting = threading.Lock()
        self._in_task = False

    def register(self, *, in_every_app: bool = False) -> None:
        """A spawned process runs the tasks of a copy of the app, which has only those that are shared."""
        runtime = self._runtime

        class WakeUpRequest(Request):  # type: ignore[misc]
            def cancel(self, *args: Any, **kwargs: Any) -> None:
                runtime.preemption.abort()
                with suppress(NotImplementedError):  # on the solo pool, where it would be raised in the handler
                    super().cancel(*args, **kwargs)

        options = {
            "Request": WakeUpRequest,
            "acks_late": True,  # so that a busy process holds no further wake-up back from an idle one
            "acks_on_failure_or_timeout": True,
            "reject_on_worker_lost": False,
            "ignore_result": True,
            "store_errors_even_if_ignored": False,
            "track_started": False,
            "base": Task,
        }
        for handler in runtime.handlers:
            for name in (handler.name, *handler.options.aliases):
                if in_every_app:
                    # The original app has the task already.
                    with warnings.catch_warnings(action="ignore", category=DuplicateTaskNameWarning):
                        shared_task(name=task_name(handler.kind, name), **options)(self._body(handler))
                elif task_name(handler.kind, name) not in runtime.app.tasks:
                    own = {"name": task_name(handler.kind, name), "shared": False, "lazy": False}
                    runtime.app.task(self._body(handler), **own, **options).rate_limit = None

    def serve(self, parent: Parent) -> None:
        """In the worker before it forks, and in each process that it spawns."""
        self.parent = parent
        self._runtime.preemption.share(parent.memory.preemption)
        signals.task_prerun.connect(self._on_other_task)
        signals.task_postrun.connect(self._on_other_task)
        signals.worker_process_shutdown.connect(self.stop_executor)

    def count_held(self) -> int:
        """How many of the pool's tasks wait for a handler's call."""
        return self.parent.memory.held_tasks() if self.parent else 0

    def _on_other_task(self, sender: Any, task_id: str, signal: object, **_: object) -> None:
        if not sender.name.startswith(TASK_PREFIX):
            (self._other_tasks.add if signal is signals.task_prerun else self._other_tasks.discard)(task_id)
            if executor := self._executors.get(os.getpid()):
                executor.activity.note_other_tasks(len(self._other_tasks))

    def _take_ids(self, parent: Parent) -> None:
        """Handlers' ids change only if the database is restored to a time before a handler was recorded."""
        self._ids_version = parent.memory.ids_version
        for named, handler_id in zip(parent.handlers, parent.memory.ids, strict=True):
            if handler := self._runtime.handlers.get(*named):
                handler.id = handler_id
        self._runtime.wake_up_sender.forget_names()

    def _body(self, handler: Handler) -> Any:
        def wake_up(level: int, token: int, passed_on: int = 0) -> None:
            if self.parent and self.parent.memory.ids_version != self._ids_version:
                self._take_ids(self.parent)
            executor = self.executor()
            self._in_task = True
            try:
                executor.run(handler, WakeUp(Lane(handler.id, level), token))
            finally:
                self._in_task = False
            if (
                executor.host.told_to_stop and not self._runtime.preemption.stopping
            ):  # the signal was for this child alone
                signal.raise_signal(signal.SIGTERM)

        return wake_up

    def executor(self) -> Executor:
        """Threads and connections do not survive a fork, so each process makes its own."""
        if (executor := self._executors.get(os.getpid())) is not None:
            return executor
        with self._starting:
            if os.getpid() not in self._executors:
                self._executors[os.getpid()] = self._start_executor()
            return self._executors[os.getpid()]

    def _start_executor(self) -> Executor:
        parent = self.parent
        assert parent is not None, "only a worker runs the tasks of handlers"
        is_child = os.getpid() != parent.pid
        activity = parent.memory.activity_for(current_process_index(base=0) or 0 if is_child else 0)
        supervised = is_child and activity is not None
        executor = self._runtime.executor(
            threads=self._runtime.settings.threads,
            thread_connections=self._thread_connections(),
            parent_id=parent.process_id,
            activity=activity,
            is_replaceable=supervised,
        )
        executor.activity.note_other_tasks(len(self._other_tasks))
        executor.start()
        if is_child:
            self._finish_before_exit(executor)
            BackgroundLoop("watch on the worker", lambda: _end_with(parent)).start()
        return executor

    def _thread_connections(self) -> int:
        """Beyond the size of an application's own pool, calls would wait for that pool, and on the clock."""
        runtime = self._runtime
        most, engine = runtime.settings.thread_connections, runtime.sessions.engine
        if engine is not runtime.database.engine and isinstance(engine.pool, QueuePool):
            return min(most, engine.pool.size() or most)
        return most

    def _finish_before_exit(self, executor: Executor) -> None:
        """systemd and others signal the whole process group, which would cut the running handler short."""
        exit_now = signal.getsignal(signal.SIGTERM)

        def on_sigterm(number: int, frame: Any) -> None:
            executor.host.told_to_stop = True
            if callable(exit_now) and (not self._in_task or self._runtime.preemption.aborted):
                exit_now(number, frame)

        signal.signal(signal.SIGTERM, on_sigterm)

    def stop_executor(self, **_: object) -> None:
        if executor := self._executors.pop(os.getpid(), None):
            executor.stop()


def _end_with(parent: Parent) -> float:
    """Only Linux ends a pool's processes with their worker. Left alone, this one would have no supervisor."""
    if os.getppid() != parent.pid:
        os._exit(1)
    return 1.0
