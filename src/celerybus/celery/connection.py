"""The application's connections to its broker."""

from typing import Any

from kombu import Connection as KombuConnection

from celerybus.celery import rabbitmq, redis


class Connection(KombuConnection):  # type: ignore[misc]
    """Serves queues by level on Redis and on the embedded broker, whatever the order given to `-Q`."""

    def get_transport_cls(self) -> Any:
        if self.transport_cls in ("sqla", "sqlalchemy") and str(self.hostname).startswith("sqlite"):
            from celerybus.celery.embedded import Transport

            return Transport
        return super().get_transport_cls()

    def collect(self, socket_timeout: float | None = None) -> None:
        """A channel that failed to close is used again, for late acks, and ends the worker if its client is gone."""
        transport = self._transport
        super().collect(socket_timeout)
        if transport is not None:
            transport.client = self

    def create_transport(self) -> Any:
        stock = self.get_transport_cls()
        adapted = redis.adapted(stock) if stock.driver_type == "redis" else rabbitmq.ADAPTED.get(stock, stock)
        return adapted(client=self)
