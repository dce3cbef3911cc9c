"""Each handler's Celery task, and the executor that those tasks share in a process."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

from celery import Task
from celery.worker.request import Request

from celerybus.delivery.celery.queues import task_name
from celerybus.delivery.executor import Executor
from celerybus.delivery.handler import Handler
from celerybus.delivery.runtime import Runtime
from celerybus.store.wake_ups import Lane, WakeUp

_NEVER = 10**8  # seconds


class Tasks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.worker_id: int | None = None
        self.worker_pid: int | None = None
        self._executors: dict[int, Executor] = {}  # by process id
        self._starting = threading.Lock()
        self._in_turn = False

    def register(self) -> None:
        runtime = self._runtime

        class WakeUpRequest(Request):  # type: ignore[misc]
            def cancel(self, *args: Any, **kwargs: Any) -> None:
                runtime.bell.abort()
                with suppress(NotImplementedError):  # on the solo pool, where it would be raised in the handler
                    super().cancel(*args, **kwargs)

        conf = runtime.app.conf
        options = {
            "Request": WakeUpRequest,
            "acks_late": True,  # so that a busy process holds no further wake-up back from an idle one
            "acks_on_failure_or_timeout": True,
            "reject_on_worker_lost": False,
            "ignore_result": True,
            "store_errors_even_if_ignored": False,
            "track_started": False,
            "shared": False,
            "lazy": False,
        }
        # The application's limits are for its own tasks; a handler has ours.
        if conf.task_time_limit or conf.task_soft_time_limit:
            options |= {"time_limit": _NEVER, "soft_time_limit": _NEVER}
        for handler in runtime.handlers:
            for name in (handler.name, *handler.options.aliases):
                if task_name(handler.kind, name) not in runtime.app.tasks:
                    task = runtime.app.task(
                        self._body(handler), name=task_name(handler.kind, name), base=Task, **options
                    )
                    task.rate_limit = None

    def _body(self, handler: Handler) -> Any:
        def wake_up(level: int, token: int, passed_on: int = 0) -> None:
            executor = self.executor()
            self._in_turn = True
            try:
                executor.run(handler, WakeUp(Lane(handler.id, level), token))
            finally:
                self._in_turn = False
            if executor.told_to_stop and not executor.bell.stopping:  # the signal was for this child alone
                signal.raise_signal(signal.SIGTERM)

        return wake_up

    def executor(self) -> Executor:
        """Threads and connections do not survive a fork, so each process makes its own."""
        if (executor := self._executors.get(os.getpid())) is not None:
            return executor
        with self._starting:
            if os.getpid() not in self._executors:
                if self.worker_id is None:  # a child that was spawned, not forked
                    self._runtime.record_or_explain(waiting=True)
                is_child = os.getpid() != self.worker_pid
                executor = Executor(self._runtime, parent_id=self.worker_id, is_replaceable=is_child).start()
                self._executors[os.getpid()] = executor
                if is_child:
                    self._finish_before_exit(executor)
            return self._executors[os.getpid()]

    def _finish_before_exit(self, executor: Executor) -> None:
        """systemd and others signal the whole process group, which would cut the running handler short."""
        exit_now = signal.getsignal(signal.SIGTERM)

        def on_sigterm(number: int, frame: Any) -> None:
            executor.told_to_stop = True
            if callable(exit_now) and (not self._in_turn or executor.bell.aborted):
                exit_now(number, frame)

        signal.signal(signal.SIGTERM, on_sigterm)

    def stop_executor(self, **_: object) -> None:
        if executor := self._executors.pop(os.getpid(), None):
            executor.stop()
