"""A process's heartbeat."""

import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import exc

from celerybus.engine import troubles
from celerybus.engine.background import BackgroundLoop
from celerybus.store import processes
from celerybus.store.backends.registry import backend_of
from celerybus.store.database import Database
from celerybus.store.outages import Trouble, classify
from celerybus.store.processes import HEARTBEAT, LEASE, Process
from celerybus.store.wake_ups import new_token

# A process that has just started cannot tell whether an outage has just ended. This is how long the others then
# need to reconnect: the longest gap between two of their tries, and a margin.
_TIME_TO_RECONNECT = 3.0


def this_process(role: str, *, parent_id: int | None = None, queues: str | None = None) -> Process:
    return Process(new_token(), role, socket.gethostname(), os.getpid(), parent_id, queues)


class Heartbeat:
    def __init__(
        self,
        database: Database,
        process: Process,
        *,
        on_silence: Callable[[], None] = lambda: None,
        on_return: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_silence` is called when the database has stopped answering, and `on_return` after any outage."""
        self._shared, self.process = database, process
        self._on_silence, self._on_return = on_silence, on_return
        # With a connection that nothing else borrows, it is sure to notice when all of them have frozen.
        self._database = database.twin() if database.has_server else database
        self._last_beat = -LEASE
        self._judges_from = math.inf
        self._others_need = LEASE if database.was_unreachable(time.monotonic() - LEASE) else _TIME_TO_RECONNECT
        self._after_silence = False
        self.background = BackgroundLoop("heartbeat", self._beat)

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self._last_beat < LEASE / 2

    @property
    def may_judge_others(self) -> bool:
        """After an outage everyone looks dead, until they have had a whole lease to say otherwise."""
        return self.is_fresh and time.monotonic() > self._judges_from

    def fresh_id(self) -> int:
        """The process's id, for a claim. One that others may be taking for dead beats first."""
        if not self.is_fresh:
            self._beat()
        return self.process.id

    def _beat(self) -> float:
        began = time.monotonic()
        try:
            with self._database.heartbeat_transaction(patience=LEASE / 2) as connection:
                if self._after_silence:
                    backend_of(connection).end_transactions(connection, self.process.id)
                processes.beat(connection, self.process, troubles.dump())
        except exc.DBAPIError as error:
            self._last_beat, self._others_need = -LEASE, LEASE
            if self._shared.has_server:  # the pooled connections are gone too, and a handler would trip on one
                self._shared.close()
            if Trouble.SILENCE in classify(error):
                self._after_silence = True
                self._on_silence()
            raise
        if not self.is_fresh:
            self._judges_from, self._others_need = time.monotonic() + self._others_need, LEASE
            self._on_return()
        self._last_beat, self._after_silence = began, False
        return HEARTBEAT

    def leave(self) -> None:
        self.background.stop()
        with suppress(exc.SQLAlchemyError), self._database.transaction(patience=2) as connection:
            processes.leave(connection, [self.process.id])
        if self._database is not self._shared:
            self._database.close()
