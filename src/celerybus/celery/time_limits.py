"""Keeps Celery's time limits to the application's own tasks. A handler has its own limit, which the bus enforces."""

from typing import Any

from kombu.utils.imports import symbol_by_name

from celerybus.celery.queues import TASK_PREFIX


def exempt_handlers(worker: Any) -> None:
    """Call it before the pool is made, which would apply the worker's limits to every task."""
    hard, soft = worker.time_limit, worker.soft_time_limit
    worker.time_limit = worker.soft_time_limit = None
    for name, task in worker.app.tasks.items():
        if name.startswith(TASK_PREFIX):
            task.time_limit = task.soft_time_limit = None
        elif hard or soft:
            task.Request = _with_defaults(symbol_by_name(task.Request), hard, soft)


def _with_defaults(base: Any, hard: float | None, soft: float | None) -> type:
    """Set on the task itself, the limits would travel to other workers with each message that this one sends."""

    class Request(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            given: tuple[float | None, float | None] = self.time_limits  # type: ignore[has-type]
            self.time_limits = (given[0] or self.task.time_limit or hard, given[1] or self.task.soft_time_limit or soft)

    return Request
