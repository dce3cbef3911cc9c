"""What every handler's transaction does, whichever ORM works in it: it connects on demand, and knows an outage."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sqlalchemy import Connection, Engine, exc

from celerybus.store import outages
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.callers import Callers
from celerybus.store.sqlalchemy_internals import await_
from celerybus.store.wake_ups import Lane
from celerybus.transactions.base import ConnectionShare, HandlerTransaction, WakeUps

T = TypeVar("T")

_PAUSES_WHEN_CROWDED = (0.05, 0.1, 0.2, 0.4, 0.75, 1.0, 1.0, 1.5)
_MOST_DEAD = 100  # connections tried in a row: more than a pool holds


class OnConnection(HandlerTransaction):
    _is_marking = False

    def __init__(self, engine: Engine, callers: Callers, wake_ups: WakeUps, share: ConnectionShare | None) -> None:
        """With a `share`, it waits for its turn at the process's connections."""
        self.engine, self._callers, self._wake_ups, self._share = engine, callers, wake_ups, share
        self._database = callers.database
        self.connection: HandlerConnection | None = None
        self._connecting = asyncio.Lock() if engine.dialect.is_async else None
        self._refusal: tuple[exc.SQLAlchemyError, float] | None = None  # why and when it could not connect
        self._judged: tuple[object, bool] = (None, False)

    @property
    def touched(self) -> bool:
        return self.connection is not None or self._refusal is not None

    @property
    def lost_server_pid(self) -> int | None:
        connection = self.connection
        return connection.backend_pid if connection is not None and connection.invalidated else None

    @property
    def met_an_outage(self) -> bool:
        trouble = self._refusal or (self.connection and self.connection.trouble)
        if trouble and trouble is not self._judged[0]:
            self._judged = (trouble, False)
            if not self._connecting:
                self._judged = (trouble, self._was_outage())
            else:
                with suppress(asyncio.CancelledError):  # the attempt is ending as it is, and must still be closed
                    self._judged = (trouble, await_(asyncio.to_thread(self._was_outage)))
        return self._judged[1]

    def _was_outage(self) -> bool:
        if self._refusal is None:
            return self.connection is not None and self.connection.was_outage()
        on_own_engine = self._connecting is not None or self.engine is self._database.engine
        return outages.kept_from_connecting(self._database, *self._refusal, on_own_engine=on_own_engine)

    def connect(self) -> HandlerConnection:
        if self.connection is not None:
            self.connection.wait_until_free()
        if self._connecting and (self.connection is None or self._connecting.locked()):
            await_(self._connecting.acquire())  # a handler may gather several statements
            try:
                return self._connect()
            finally:
                self._connecting.release()
        return self._connect()

    def _connect(self) -> HandlerConnection:
        if self.connection is None:
            if self._share:
                self._share.take()
            began = time.monotonic()
            try:
                self.connection = self._spare_connection()
            except BaseException as error:
                if isinstance(error, exc.SQLAlchemyError):
                    self._refusal = (error, began)
                if self._share:
                    self._share.release()
                raise
        self.connection.spans_commits = self.spans_commits
        return self.connection

    def _spare_connection(self) -> HandlerConnection:
        """A server that has none to spare mostly has one a moment later."""
        for pause in _PAUSES_WHEN_CROWDED:
            try:
                return self._live_connection()
            except exc.DBAPIError as error:
                if outages.Trouble.CROWDED not in outages.classify(error):
                    raise
            if self._connecting:
                await_(asyncio.sleep(pause))
            else:
                time.sleep(pause)
        return self._live_connection()

    def _live_connection(self) -> HandlerConnection:
        for _ in range(_MOST_DEAD):
            try:
                # It is in `self.connection` meanwhile, so that it can be cut if the server is silent.
                connection = self.connection = self._database.handler_connection(self.engine)
                if connection.is_alive():
                    connection.start()
                    self._on_connected(connection)
                    return connection
            except BaseException as error:
                self._drop_connection()
                if not (isinstance(error, exc.DBAPIError) and error.connection_invalidated):
                    raise
            self._drop_connection()
        raise exc.DisconnectionError("The database ends each connection as soon as it is made.")

    def _drop_connection(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.release()

    def _on_connected(self, connection: HandlerConnection) -> None:
        """Before the handler gets it."""

    def _commit_with(self, mark: Callable[[Connection], T]) -> T:
        """Run `mark` as the bus, and let one real commit through."""
        connection = self.connect()
        connection.make_writable(self._end_savepoints)
        with connection.as_the_bus(before_commit=True):
            self._is_marking = True
            try:
                result = mark(connection)
            finally:
                self._is_marking = False
        connection.defers_commits = False
        try:
            self._really_commit(connection)
        finally:
            connection.defers_commits = True
        return result

    def _end_savepoints(self) -> None:
        """Those that the handler has left open."""

    def _really_commit(self, connection: HandlerConnection) -> None:
        connection.commit()

    def wake_after_commit(self, lane: Lane) -> None:
        self._wake_ups.after_commit(self.connect(), lane)

    def cancel_statement(self) -> None:
        if connection := self.connection:
            connection.cancel_statement()

    def cut(self) -> None:
        if connection := self.connection:
            connection.cut()
