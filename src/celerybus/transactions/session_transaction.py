"""A handler's transaction on SQLAlchemy: a session whose commits are deferred until the engine's own."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, exc
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import Session, SessionTransaction

from celerybus.model.errors import BusError
from celerybus.store import outages
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.callers import Callers
from celerybus.store.sqlalchemy_internals import await_, has_before_commit_listeners
from celerybus.store.wake_ups import Lane
from celerybus.transactions.base import ConnectionShare, HandlerTransaction, WakeUps, Write
from celerybus.transactions.deferred import DeferredWrites
from celerybus.transactions.sessions import Sessions

T = TypeVar("T")

_PAUSES_WHEN_CROWDED = (0.05, 0.1, 0.2, 0.4, 0.75, 1.0, 1.0, 1.5)
_MOST_DEAD = 100  # connections tried in a row: more than a pool holds


class SessionTransactions:
    def __init__(self, sessions: Sessions, callers: Callers, wake_ups: WakeUps) -> None:
        self._parts = sessions, callers, wake_ups

    def begin(self) -> HandlerTransaction:
        return OnSession(*self._parts)

    def begin_async(self, engine: AsyncEngine, share: ConnectionShare | None) -> HandlerTransaction:
        return OnSession(*self._parts, engine, share)

    def drop_connections(self) -> None:
        self._parts[0].engine.dispose()


class OnSession(HandlerTransaction):
    def __init__(
        self,
        sessions: Sessions,
        callers: Callers,
        wake_ups: WakeUps,
        async_engine: AsyncEngine | None = None,
        share: ConnectionShare | None = None,
    ) -> None:
        """An async one waits for its handler's `share` of the process's connections."""
        self._callers, self._wake_ups = callers, wake_ups
        self._is_marking = self.is_committing = False
        self._wrote_in: SessionTransaction | None = None
        given: Any = sessions.open_async(async_engine) if async_engine else sessions.open()
        self._given = given
        self.session: Session = given.sync_session if async_engine else given
        self.engine: Engine = async_engine.sync_engine if async_engine else sessions.engine
        self.session.owner = self
        self.connection: HandlerConnection | None = None
        self.readers: dict[Engine, Connection] = {}  # on engines that cannot join the transaction
        self._database = sessions.database
        self._share = share
        self._connecting = asyncio.Lock() if async_engine else None
        self._deferred = DeferredWrites(self.session) if async_engine else None
        self._rolled_back_in: SessionTransaction | None = None
        self._refusal: tuple[exc.SQLAlchemyError, float] | None = None  # why and when it could not connect
        self._judged: tuple[object, bool] = (None, False)

    @property
    def user_session(self) -> Any:
        return self._given

    @property
    def lost_backend(self) -> int | None:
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

    @property
    def touched(self) -> bool:
        return self.connection is not None or self._refusal is not None or self.session.in_transaction()

    @property
    def commit_runs_no_sql(self) -> bool:
        return not has_before_commit_listeners(self.session) and not self.session.in_nested_transaction()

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
                await_(self._share.acquire())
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
                    connection.observer, connection.before_rollback = self._deferred, self._note_rollback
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

    def _joined(self) -> Connection:
        """The connection, inside whatever savepoint the handler has open."""
        return self.session.connection(bind_arguments={"bind": self.connect()})

    def run(self, work: Callable[[Connection], T]) -> T:
        connection = self.connect() if self._is_marking else self._joined()
        with self._callers.as_the_bus(connection):
            return work(connection)

    def wake_after_commit(self, lane: Lane) -> None:
        self._wake_ups.after_commit(self.connect(), lane)

    def flush(self) -> None:
        self.session.flush()

    def write(self, write: Write[T]) -> T:
        answer = super().write(write)
        self._wrote_in = self.session.get_transaction()
        return answer

    @property
    def has_uncommitted_writes(self) -> bool:
        """Whether an emit, notification or start is newer than the handler's last commit() or rollback()."""
        return self._wrote_in is not None and self._wrote_in is self.session.get_transaction()

    def write_at_commit(self, write: Write[object]) -> None:
        assert self._deferred is not None
        self._deferred.add(write)
        self._wrote_in = self.session.get_transaction()

    def _note_rollback(self) -> None:
        self._rolled_back_in = self.session.get_transaction()

    def _require_session_in_step(self) -> None:
        """The session would refuse to commit, but only after the mark, which may carry the COMMIT."""
        if self._rolled_back_in and self._rolled_back_in is self.session.get_transaction() and self.session.is_active:
            raise BusError("The handler rolled back ctx.session's connection, but not the session. Use its rollback().")

    def commit(self, mark: Callable[[Connection], T]) -> T:
        self._require_session_in_step()
        self.session.flush()
        connection = self.connect()
        connection.require_unlost()
        if self._deferred or not connection.in_transaction():
            self._joined()
        connection.make_writable(self._end_savepoints)
        with connection.as_the_bus(before_commit=True):
            self._is_marking = True
            try:
                while self._deferred:
                    self.write(self._deferred.take_first())
                result = mark(connection)
            finally:
                self._is_marking = False
        connection.defers_commits = False
        try:
            self._commit_session()
            if connection.in_transaction():  # begun on the connection itself, so the session left it open
                connection.commit()
        finally:
            connection.defers_commits = True
        return result

    def _commit_session(self) -> None:
        self.is_committing = True
        try:
            self.session.commit()
        finally:
            self.is_committing = False

    def _end_savepoints(self) -> None:
        while savepoint := self.session.get_nested_transaction():
            savepoint.commit()

    def cancel_statement(self) -> None:
        if connection := self.connection:
            connection.cancel_statement()

    def cut(self) -> None:
        if connection := self.connection:
            connection.cut()

    def roll_back(self) -> None:
        if self.connection is not None:
            self.connection.remember_settings()
        self.session.rollback()
        if self._deferred:
            self._deferred.clear()
        if self.connection is not None:
            self.connection.discard()

    def close(self) -> None:
        self._wrote_in = None
        try:
            if self.connection is not None:
                self.connection.release(self.session.close)
            else:
                with suppress(exc.SQLAlchemyError):
                    self.session.close()
        finally:
            # Ends the reference cycle, and tells a session that outlives its handler.
            self.session.owner = None  # type: ignore[attr-defined]
            if self._share and self.connection is not None:
                self._share.release()
            for reader in self.readers.values():
                with suppress(exc.SQLAlchemyError):
                    reader.close()
