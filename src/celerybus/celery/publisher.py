"""Our own connections to the broker. They give up quickly, because a wake-up is only a hint."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

from kombu import Consumer, Producer, Queue
from kombu.exceptions import ChannelError
from kombu.utils.encoding import bytes_to_str

from celerybus.celery.first_use import apart_from_forks
from celerybus.celery.queues import NEW_EVENTS_QUEUE, queue_named, task_name
from celerybus.engine.background import log
from celerybus.model.errors import BusError
from celerybus.model.priorities import Priority
from celerybus.store.wake_ups import WakeUp

T = TypeVar("T")

_TIMEOUT = 2.0
_REST_AFTER_FAILURE = 1.0
_NOT_FOUND = 404
MOST_ANNOUNCEMENTS = 10
HANDLER_ID = "celerybus_handler"  # a header
_IMPATIENT = {
    "redis": {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT, "retry_on_timeout": False},
    "amqp": {"read_timeout": _TIMEOUT, "write_timeout": _TIMEOUT},
}


class WakeUpMessage(NamedTuple):
    """A handler's task, its arguments, and its id for a worker that knows it by an earlier name."""

    task: str
    level: int
    token: int
    passed_on: int = 0
    handler_id: int | None = None


class _Link:
    """A connection that is made when needed and dropped at its first error."""

    def __init__(self, connect: Callable[..., Any]) -> None:
        self._connect = connect
        self.connection: Any = None
        self._producer: Producer | None = None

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

    def producer(self) -> Producer:
        self._producer = self._producer or Producer(self.channel(), auto_declare=False)
        return self._producer

    @property
    def is_amqp(self) -> bool:
        return bool(self.connection.transport.driver_type == "amqp")

    def size_of(self, queue: str) -> int | None:
        """None if there is no such queue. RabbitMQ is only asked: whoever declares a queue fixes its arguments."""
        try:
            return int(Queue(queue).queue_declare(channel=self.channel(), passive=self.is_amqp).message_count)
        except ChannelError as error:
            if error.reply_code != _NOT_FOUND:
                raise
            return None

    def drop(self) -> None:
        connection, self.connection, self._producer = self.connection, None, None
        if connection is not None:
            with suppress(Exception):
                connection.collect(socket_timeout=0.1)


class Publisher:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._link = _Link(app.connection_for_write)
        self._using = threading.Lock()
        self._is_new = True
        self._failed_at: float | None = None
        self._allowance = 0  # announcements that may be sent before the queue's length is read again

    def _try(self, action: Callable[[Producer], T]) -> T | None:
        with self._using, apart_from_forks() if self._is_new else nullcontext():
            self._is_new = False
            if self._failed_at is not None and time.monotonic() - self._failed_at < _REST_AFTER_FAILURE:
                return None
            try:
                result = action(self._link.producer())
            except Exception as error:
                self._link.drop()
                if self._failed_at is None:
                    cause = error if isinstance(error, BusError) else f"The broker is away ({type(error).__name__})."
                    log.warning("%s Work is safe in the database.", cause)
                self._failed_at = time.monotonic()
                return None
            self._failed_at = None
            return result

    def _publish(self, producer: Producer, queue: str, body: object, **options: Any) -> None:
        # Straight to the queue: bindings vanish with a wiped Redis, and the application's routes are its own.
        # A process that serves no queues may lack the workers' settings for them, so it declares none. RabbitMQ drops
        # what it sends before any worker has been up, and the first worker finds that work in the database.
        queues = self._app.amqp.queues
        declare = [queues[queue]] if self._link.is_amqp and queue in queues else []
        producer.publish(body, exchange="", routing_key=queue, declare=declare, **options)

    def wake(self, wake_ups: Sequence[tuple[str, str, WakeUp]]) -> None:
        self.send(
            [
                WakeUpMessage(task_name(kind, name), int(lane.level), token, 0, lane.handler_id)
                for kind, name, (lane, token) in wake_ups
            ]
        )

    def send(self, messages: Sequence[WakeUpMessage]) -> None:
        def publish(producer: Producer) -> None:
            with producer.batch():
                for task, *arguments, handler_id in messages:
                    level = Priority(arguments[0])
                    headers, properties, body, _ = self._app.amqp.as_task_v2(
                        str(uuid4()), task, arguments, ignore_result=True, argsrepr=level.name, kwargsrepr="{}"
                    )
                    headers[HANDLER_ID] = handler_id
                    self._publish(producer, level.queue, body, headers=headers, serializer=serializer, **properties)

        serializer = self._app.conf.task_serializer
        if messages:
            self._try(publish)

    def announce_events(self, level: int) -> None:
        """Tell a worker of new events, unless earlier announcements still fill the queue."""

        def announce(producer: Producer) -> None:
            if self._allowance <= 0:
                self._allowance = MOST_ANNOUNCEMENTS - (self._link.size_of(NEW_EVENTS_QUEUE) or 0)
            if self._allowance > 0:
                self._allowance -= 1
                self._publish(producer, NEW_EVENTS_QUEUE, Priority(level).name, content_type="text/plain")

        self._try(announce)

    def waiting_at(self, level: int) -> int | None:
        return self._try(lambda _: self._link.size_of(Priority(level).queue) or 0)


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
                # One that was declared under other settings serves as it is.
                exists = self._link.size_of(NEW_EVENTS_QUEUE) is not None and self._link.is_amqp
                Consumer(
                    self._link.channel(), [queue], no_ack=True, auto_declare=not exists, on_message=self._hear
                ).consume()
            with suppress(TimeoutError):
                self._link.connection.drain_events(timeout=1)
        except Exception:
            self._link.drop()  # Celery's own consumer reports the outage
            return _REST_AFTER_FAILURE
        return 0.0
