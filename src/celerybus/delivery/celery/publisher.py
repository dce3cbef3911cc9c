"""Our own connections to the broker. They give up quickly, because a wake-up is only a hint."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from uuid import uuid4

from kombu import Consumer, Producer
from kombu.utils.encoding import bytes_to_str

from celerybus.delivery.celery.queues import NEW_EVENTS_QUEUE, queue_named, task_name
from celerybus.delivery.routine import log
from celerybus.priorities import Priority
from celerybus.store.wake_ups import WakeUp

T = TypeVar("T")

_TIMEOUT = 2.0
_REST_AFTER_FAILURE = 1.0
_MOST_ANNOUNCEMENTS = 10
_IMPATIENT = {
    "redis": {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT, "retry_on_timeout": False},
    "amqp": {"read_timeout": _TIMEOUT, "write_timeout": _TIMEOUT},
}


class _Link:
    """A connection that is made when needed and dropped at its first error."""

    def __init__(self, connect: Callable[..., Any]) -> None:
        self._connect = connect
        self.connection: Any = None

    def channel(self) -> Any:
        if self.connection is None:
            self.connection = self._connect(connect_timeout=_TIMEOUT, heartbeat=0)
            options = _IMPATIENT.get(self.connection.get_transport_cls().driver_type, {})
            self.connection.transport_options = {
                **self.connection.transport_options,
                **options,
                "max_retries": 0,
            }
        return self.connection.default_channel

    def drop(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            with suppress(Exception):
                connection.collect(socket_timeout=0.1)


class Publisher:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._link = _Link(app.connection_for_write)
        self._using = threading.Lock()
        self._failed_at: float | None = None
        self._was_heard = False

    def _try(self, action: Callable[[Any], T]) -> T | None:
        with self._using:
            if self._failed_at is not None and time.monotonic() - self._failed_at < _REST_AFTER_FAILURE:
                return None
            try:
                result = action(self._link.channel())
            except Exception as error:
                self._link.drop()
                if self._failed_at is None:
                    log.warning("The broker is away (%s). Work is safe in the database.", type(error).__name__)
                self._failed_at = time.monotonic()
                return None
            self._failed_at = None
            return result

    def _publish(self, channel: Any, queue: str, body: object, **options: Any) -> None:
        # Straight to the queue: bindings vanish with a wiped Redis, and the application's routes are its own.
        declare = [queue_named(self._app, queue)] if self._link.connection.transport.driver_type == "amqp" else []
        Producer(channel, auto_declare=False).publish(body, exchange="", routing_key=queue, declare=declare, **options)

    def _waiting(self, channel: Any, queue: str) -> int:
        return int(queue_named(self._app, queue).queue_declare(channel=channel).message_count)

    def wake(self, kind: str, name: str, wake_up: WakeUp) -> None:
        self.send(task_name(kind, name), wake_up.lane.level, wake_up.token)

    def send(self, task: str, level: int, token: int, passed_on: int = 0) -> None:
        arguments = (int(level), token, passed_on)
        headers, properties, body, _ = self._app.amqp.as_task_v2(
            str(uuid4()), task, arguments, ignore_result=True, argsrepr=Priority(level).name, kwargsrepr="{}"
        )
        options = {"headers": headers, "serializer": self._app.conf.task_serializer, **properties}
        self._try(lambda channel: self._publish(channel, Priority(level).queue, body, **options))

    def announce_events(self, level: int) -> None:
        """Unless announcements are piling up. While they were not, that is looked at afterwards, which is sooner."""

        def is_piling_up(channel: Any) -> bool:
            self._was_heard = self._waiting(channel, NEW_EVENTS_QUEUE) < _MOST_ANNOUNCEMENTS
            return not self._was_heard

        def announce(channel: Any) -> None:
            if self._was_heard or not is_piling_up(channel):
                self._publish(channel, NEW_EVENTS_QUEUE, Priority(level).name, content_type="text/plain")
                is_piling_up(channel)

        self._try(announce)

    def waiting_at(self, level: int) -> int | None:
        return self._try(lambda channel: self._waiting(channel, Priority(level).queue))


class Listener:
    """Hears emitters' announcements. The pool's prefetch limit does not hold for its connection."""

    def __init__(self, app: Any, on_announcement: Callable[[int], None]) -> None:
        self._app, self._on_announcement = app, on_announcement
        self._link = _Link(app.connection_for_read)

    def _hear(self, message: Any) -> None:
        self._on_announcement(Priority.__members__.get(bytes_to_str(message.body), Priority.LOWEST))

    def listen(self) -> float:
        try:
            if self._link.connection is None:
                queue = queue_named(self._app, NEW_EVENTS_QUEUE)
                Consumer(self._link.channel(), [queue], no_ack=True, on_message=self._hear).consume()
            with suppress(TimeoutError):
                self._link.connection.drain_events(timeout=1)
        except Exception:
            self._link.drop()  # Celery's own consumer reports the outage
            return _REST_AFTER_FAILURE
        return 0.0
