"""kombu's SQLAlchemy transport on SQLite, with quick polls, queues served by level, and consumed messages deleted.

A transport is written by overriding kombu's underscored methods. No other module uses kombu's private parts.
"""

import time
from contextlib import suppress
from functools import cache
from queue import Empty
from typing import Any

from kombu.transport import sqlalchemy as stock
from kombu.utils.json import dumps, loads

from celerybus.celery.queues import by_level
from celerybus.store.backends.broker_queue import CONNECTION_ERRORS, BrokerQueue

_MORE_MAY_WAIT, _BUSY_POLL, _IDLE_POLL = 0.001, 0.003, 0.04
_BUSY_FOR = 0.5


@cache
def _open(url: str, queues: str, messages: str) -> BrokerQueue:
    return BrokerQueue(url, stock.metadata, queues, messages)


class Channel(stock.Channel):  # type: ignore[misc]
    @property
    def _store(self) -> BrokerQueue:
        return _open(self.connection.client.hostname, self.queue_tablename, self.message_tablename)

    def _new_queue(self, queue: str, **_: object) -> None:
        """A queue is made by its first message."""

    def _put(self, queue: str, payload: object, **_: object) -> None:
        self._store.put(queue, dumps(payload))

    def _get(self, queue: str) -> Any:
        if taken := self._store.take([queue]):
            return loads(taken[1])
        raise Empty

    def _get_many(self, _queues: object, timeout: float | None = None) -> None:
        taken = self._store.take(by_level(self._active_queues))
        if taken is None:
            raise Empty
        queue, payload = taken
        # To the back, so that queues of one level are served in rotation.
        self._active_queues.append(self._active_queues.pop(self._active_queues.index(queue)))
        self.connection._deliver(loads(payload), queue)

    def _size(self, queue: str) -> int:
        return self._store.size(queue)

    def _purge(self, queue: str) -> int:
        return self._store.purge(queue)

    def basic_ack(self, *args: object, **kwargs: object) -> None:
        super().basic_ack(*args, **kwargs)
        self.connection.poll_now()


class Transport(stock.Transport):  # type: ignore[misc]
    Channel = Channel
    connection_errors = (*stock.Transport.connection_errors, *CONNECTION_ERRORS)
    # Without Celery's event loop, pool processes share a lock, which stays locked if an idle one is killed.
    implements = stock.Transport.implements.extend(asynchronous=True)

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._hub: Any = None
        self._next_poll: Any = None
        self._last_message = 0.0

    @property
    def _pause(self) -> float:
        return _BUSY_POLL if time.monotonic() - self._last_message < _BUSY_FOR else _IDLE_POLL

    def _take_one(self) -> None:
        self.cycle.get(self._deliver)
        self._last_message = time.monotonic()

    def register_with_event_loop(self, connection: object, loop: Any) -> None:
        self._hub = loop
        loop.call_soon(self._poll)

    def poll_now(self) -> None:
        """A task has ended, so the pool can take a message without waiting for the next poll."""
        if self._hub is not None:
            self._hub.call_soon(self._poll)

    def _poll(self) -> None:
        if self._hub is None:
            return
        if self._next_poll is not None:
            self._next_poll.cancel()
        pause = self._pause
        try:
            with suppress(Empty):
                self._take_one()
                pause = _MORE_MAY_WAIT
        finally:
            if self._hub is not None:
                self._next_poll = self._hub.call_later(pause, self._poll)

    def close_connection(self, connection: object) -> None:
        self._hub = None
        super().close_connection(connection)

    def drain_events(self, connection: object, timeout: float | None = None) -> None:
        began = time.monotonic()
        while True:
            with suppress(Empty):
                return self._take_one()
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError
            time.sleep(self._pause)
