"""The application's connections to its broker."""

from typing import Any

from kombu import Connection as KombuConnection

from celerybus.celery import rabbitmq, redis
from celerybus.store.backends.broker_queue import is_embedded


class Connection(KombuConnection):  # type: ignore[misc]
    """Serves queues by level on Redis and on the embedded broker, whatever the order given to `-Q`."""

    _made: Any = None  # the transport; kombu's own property would make one if there were none

    def get_transport_cls(self) -> Any:
        if self.transport_cls in ("sqla", "sqlalchemy") and is_embedded(str(self.hostname)):
            from celerybus.celery.embedded import Transport

            return Transport
        return super().get_transport_cls()

    def collect(self, socket_timeout: float | None = None) -> None:
        """kombu unlinks the transport here, but may still ack on its channels, which would then end the worker."""
        transport, self._made = self._made, None
        super().collect(socket_timeout)
        if transport is not None:
            transport.client = self

    def create_transport(self) -> Any:
        stock = self.get_transport_cls()
        adapted = redis.adapted(stock) if stock.driver_type == "redis" else rabbitmq.ADAPTED.get(stock, stock)
        self._made = adapted(client=self)
        return self._made
