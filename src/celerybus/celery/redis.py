"""kombu's Redis transport, with the queues served by level and less to do for each wake-up."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kombu.transport import virtual
from kombu.utils.scheduling import cycle_by_name

from celerybus.celery.queues import TASK_PREFIX, by_level
from celerybus.model.errors import BusError
from celerybus.model.priorities import LEVELS


def _is_wake_up(message: Any) -> bool:
    return str(message.headers.get("task")).startswith(TASK_PREFIX)


@cache
def adapted(stock: Any) -> type:
    """`stock` is kombu's transport class for Redis, for Redis over TLS or for Sentinel."""

    class QoS(stock.Channel.QoS):  # type: ignore[misc]
        """kombu keeps a copy in Redis of each message under way, in two round trips. Wake-ups need none."""

        def append(self, message: Any, tag: str) -> None:
            (virtual.QoS if _is_wake_up(message) else stock.Channel.QoS).append(self, message, tag)

        def ack(self, tag: str) -> None:
            try:
                is_wake_up = _is_wake_up(self.get(tag))
            except KeyError:  # it was received before the connection was lost
                is_wake_up = False
            (virtual.QoS if is_wake_up else stock.Channel.QoS).ack(self, tag)

    class Channel(stock.Channel):  # type: ignore[misc]
        # Not set among the connection's options, which `celery inspect stats` sends as JSON.
        _strategy = stock.Channel.queue_order_strategy

        @property
        def queue_order_strategy(self) -> type:
            return _level_first(self._strategy)

        @queue_order_strategy.setter
        def queue_order_strategy(self, strategy: object) -> None:
            self._strategy = strategy

    class Transport(stock):  # type: ignore[misc]
        def establish_connection(self) -> Any:
            prefix = self.client.transport_options.get("global_keyprefix", "")
            with _refusing_a_cluster(prefix):
                connection = super().establish_connection()
                # A worker waits on all of its queues with one command, which a cluster allows only within one slot.
                self.channels[-1].client.exists(*(prefix + level.queue for level in LEVELS))
            return connection

    Channel.QoS, Transport.Channel = QoS, Channel
    return Transport


@contextmanager
def _refusing_a_cluster(key_prefix: str) -> Iterator[None]:
    """A hash tag in the prefix keeps every key in one slot, and works if the URL names the node that has it."""
    from redis import exceptions  # only now is the library needed

    try:
        yield
    except exceptions.ResponseError as error:
        spread = isinstance(error, exceptions.ClusterCrossSlotError | exceptions.MovedError)
        untagged = isinstance(error, exceptions.ClusterDownError) and "{" not in key_prefix
        if spread or untagged or "in cluster mode" in str(error):
            raise BusError(
                "The broker is a Redis Cluster, which Celery cannot use. "
                "Set broker_url to a Redis without cluster mode, or to Sentinel or RabbitMQ."
            ) from None
        raise


@cache
def _level_first(strategy: object) -> type:
    class LevelFirst(cycle_by_name(strategy)):  # type: ignore[misc]
        def consume(self, n: int) -> list[str]:
            return by_level(super().consume(n))

    return LevelFirst
