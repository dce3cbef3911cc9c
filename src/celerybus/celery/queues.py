"""The queues, the order in which they are served, and the names of our tasks."""

from collections.abc import Iterable
from typing import Any

from celerybus.model.priorities import Priority

# Tells a worker of new events. It never holds more than a few messages.
NEW_EVENTS_QUEUE = "celerybus.new-events"
TASK_PREFIX = "celerybus."

_LEVEL_OF_QUEUE = {level.queue: level for level in Priority}


def task_name(kind: str, name: str) -> str:
    return f"{TASK_PREFIX}{kind}.{name}"


def queue_named(app: Any, name: str) -> Any:
    """As the application has defined it, if it has."""
    queues = app.amqp.queues
    return queues[name] if name in queues else queues.new_missing(name)


def by_level(queues: Iterable[str]) -> list[str]:
    """The application's own queues rank with DEFAULT. Queues of one level keep their order."""
    return sorted(queues, key=lambda queue: _LEVEL_OF_QUEUE.get(queue, Priority.DEFAULT))
