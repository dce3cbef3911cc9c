"""kombu's Redis transport, with the queues served by level and less to do for each wake-up."""

from functools import cache
from typing import Any

from kombu.transport import virtual
from kombu.utils.scheduling import cycle_by_name

from celerybus.delivery.celery.queues import TASK_PREFIX, by_level


def _is_wake_up(message: Any) -> bool:
    return message is not None and str(message.headers.get("task")).startswith(TASK_PREFIX)


@cache
def adapted(stock: Any) -> type:
    """Takes the class for Redis, for TLS or for Sentinel."""

    class QoS(stock.Channel.QoS):  # type: ignore[misc]
        """kombu keeps a copy in Redis of each message under way, in two round trips. A wake-up may be lost."""

        def append(self, message: Any, tag: str) -> None:
            (virtual.QoS if _is_wake_up(message) else stock.Channel.QoS).append(self, message, tag)

        def ack(self, tag: str) -> None:
            (virtual.QoS if _is_wake_up(self._delivered.get(tag)) else stock.Channel.QoS).ack(self, tag)

    channel = type("Channel", (stock.Channel,), {"QoS": QoS})
    return type("Transport", (stock,), {"Channel": channel})


def level_first(strategy: object) -> object:
    if getattr(strategy, "__name__", None) == "LevelFirst":
        return strategy

    class LevelFirst(cycle_by_name(strategy)):  # type: ignore[misc]
        def consume(self, n: int) -> list[str]:
            return by_level(super().consume(n))

    return LevelFirst
