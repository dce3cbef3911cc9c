"""kombu's SQLAlchemy transport on SQLite, made prompt, ordered by level, and tidy."""

import sqlite3
import threading
import time
from functools import cache
from queue import Empty
from typing import Any

from kombu.transport import sqlalchemy as stock
from kombu.utils.json import dumps, loads

from celerybus.delivery.celery.queues import by_level
from celerybus.store.broker_queue import BrokerQueue

_BUSY_POLL, _IDLE_POLL = 0.003, 0.04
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
        # Equals take turns.
        self._active_queues.append(self._active_queues.pop(self._active_queues.index(queue)))
        self.connection._deliver(loads(payload), queue)

    def _size(self, queue: str) -> int:
        return self._store.size(queue)

    def _purge(self, queue: str) -> int:
        return self._store.purge(queue)

    def basic_ack(self, *args: object, **kwargs: object) -> None:
        super().basic_ack(*args, **kwargs)
        self.connection.freed.set()


class Transport(stock.Transport):  # type: ignore[misc]
    Channel = Channel
    connection_errors = (*stock.Transport.connection_errors, sqlite3.OperationalError)

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.freed = threading.Event()  # a place in the pool, so there is no reason to sleep on
        self._last_message = 0.0

    def drain_events(self, connection: object, timeout: float | None = None) -> None:
        began = time.monotonic()
        while True:
            self.freed.clear()
            try:
                self.cycle.get(self._deliver, timeout=timeout)
            except Empty:
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise TimeoutError from None
                self.freed.wait(_BUSY_POLL if time.monotonic() - self._last_message < _BUSY_FOR else _IDLE_POLL)
            else:
                self._last_message = time.monotonic()
                return
