"""The queues, the order in which they are served, and the names of our tasks."""

from collections.abc import Iterable
from typing import Any

from kombu import Connection as KombuConnection
from kombu.utils.scheduling import cycle_by_name

from celerybus.priorities import Priority

# Tells a worker's dispatcher of new events. It never holds more than a few messages.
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
    """The application's own queues rank with DEFAULT. Equals keep their order."""
    return sorted(queues, key=lambda queue: _LEVEL_OF_QUEUE.get(queue, Priority.DEFAULT))


def _level_first(strategy: object) -> type:
    class LevelFirst(cycle_by_name(strategy)):  # type: ignore[misc]
        def consume(self, n: int) -> list[str]:
            return by_level(super().consume(n))

    return LevelFirst


class Connection(KombuConnection):  # type: ignore[misc]
    """Serves queues by level on Redis and on the embedded broker, whatever the order given to `-Q`."""

    transport_options: dict[str, Any]

    def get_transport_cls(self) -> Any:
        if self.transport_cls in ("sqla", "sqlalchemy") and str(self.hostname).startswith("sqlite"):
            from celerybus.delivery.celery.embedded import Transport

            return Transport
        return super().get_transport_cls()

    def collect(self, socket_timeout: float | None = None) -> None:
        """A channel that failed to close is used again, for late acks, and ends the worker if its client is gone."""
        transport = self._transport
        super().collect(socket_timeout)
        if transport is not None:
            transport.client = self

    def create_transport(self) -> Any:
        if self.get_transport_cls().driver_type == "redis":
            strategy = self.transport_options.get("queue_order_strategy", "round_robin")
            if getattr(strategy, "__name__", None) != "LevelFirst":
                self.transport_options = {
                    **self.transport_options,
                    "queue_order_strategy": _level_first(strategy),
                }
        return super().create_transport()
