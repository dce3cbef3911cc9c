"""kombu's AMQP transport, with RabbitMQ's acknowledgement timeout taken for a lost connection."""

from typing import Any

from kombu.exceptions import ChannelError
from kombu.transport import pyamqp

_PRECONDITION_FAILED = 406


class _Connection(pyamqp.Connection):  # type: ignore[misc]
    def drain_events(self, timeout: float | None = None) -> Any:
        """Celery exits at a channel's error, and reconnects at a connection's.

        Slow handlers' wake-ups are acknowledged in time. But the solo pool can do nothing while a handler runs, and
        one of the application's own tasks may wait behind a handler.
        """
        try:
            return super().drain_events(timeout)
        except ChannelError as error:
            if error.reply_code == _PRECONDITION_FAILED and "timed out" in str(error):
                raise ConnectionError(str(error)) from error
            raise


class Transport(pyamqp.Transport):  # type: ignore[misc]
    Connection = _Connection


class SSLTransport(pyamqp.SSLTransport):  # type: ignore[misc]
    Connection = _Connection


ADAPTED = {pyamqp.Transport: Transport, pyamqp.SSLTransport: SSLTransport}
