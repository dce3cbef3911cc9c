"""A handler's transaction on SQLAlchemy: a session whose commits are deferred until the engine's own."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Engine, exc
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import Session, SessionTransaction

from celerybus.model.errors import BusError
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.scanning import SavepointCommand
from celerybus.store.callers import Callers
from celerybus.store.keyset import Keyset, Position
from celerybus.transactions.base import ConnectionShare, HandlerTransaction, Pager, WakeUps, Write
from celerybus.transactions.connected import OnConnection
from celerybus.transactions.deferred import DeferredWrites
from celerybus.transactions.sessions import Sessions

T = TypeVar("T")


class SessionTransactions:
    def __init__(self, sessions: Sessions, callers: Callers, wake_ups: WakeUps) -> None:
        self._parts = sessions, callers, wake_ups

    def begin(self, share: ConnectionShare | None = None) -> HandlerTransaction:
        return OnSession(*self._parts, None, share)

    def begin_async(self, engine: AsyncEngine, share: ConnectionShare | None) -> HandlerTransaction:
        return OnSession(*self._parts, engine, share)

    def drop_connections(self) -> None:
        self._parts[0].engine.dispose()


class _SessionPager(NamedTuple):
    keyset: Keyset
    session: Session

    def fingerprint(self) -> str:
        return self.keyset.fingerprint()

    def refuse_null_keys(self) -> None:
        self.keyset.refuse_null_keys(self.session)

    def page(self, after: Position | None, size: int) -> tuple[Sequence[Any], Position | None]:
        return self.keyset.page(self.session, after, size)


class OnSession(OnConnection):
    def __init__(
        self,
        sessions: Sessions,
        callers: Callers,
        wake_ups: WakeUps,
        async_engine: AsyncEngine | None = None,
        share: ConnectionShare | None = None,
    ) -> None:
        engine = async_engine.sync_engine if async_engine else sessions.engine
        super().__init__(engine, callers, wake_ups, share)
        self.is_committing = False
        self._wrote_in: SessionTransaction | None = None
        given: Any = sessions.open_async(async_engine) if async_engine else sessions.open()
        self._given = given
        self.session: Session = given.sync_session if async_engine else given
        self.session.owner = self
        self.readers: dict[Engine, Connection] = {}  # on engines that cannot join the transaction
        self._deferred = DeferredWrites(self.session) if async_engine else None
        self._rolled_back_in: SessionTransaction | None = None

    @property
    def user_session(self) -> Any:
        return self._given

    @property
    def touched(self) -> bool:
        return super().touched or self.session.in_transaction()

    def _on_connected(self, connection: HandlerConnection) -> None:
        connection.observer = self

    def after_commit(self) -> None:
        if self._deferred is not None:
            self._deferred.after_commit()

    def after_rollback(self, *, only_on_driver: bool) -> None:
        if not only_on_driver:
            self._rolled_back_in = self.session.get_transaction()
        if self._deferred is not None:
            self._deferred.after_rollback()

    def after_savepoint(self, command: SavepointCommand) -> None:
        if self._deferred is not None:
            self._deferred.after_savepoint(command)

    def pager(self, query: object, key: object) -> Pager:
        return _SessionPager(Keyset(query, key), self.session)

    def _joined(self) -> Connection:
        """The connection, inside whatever savepoint the handler has open."""
        return self.session.connection(bind_arguments={"bind": self.connect()})

    def run(self, work: Callable[[Connection], T]) -> T:
        connection = self.connect() if self._is_marking else self._joined()
        with self._callers.as_the_bus(connection):
            return work(connection)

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

    @property
    def waiting_for_commit(self) -> list[Write[object]]:
        return list(self._deferred or ())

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

        def write_and_mark(connection: Connection) -> T:
            while self._deferred:
                self.write(self._deferred.take_first())
            return mark(connection)

        return self._commit_with(write_and_mark)

    def _really_commit(self, connection: HandlerConnection) -> None:
        self.is_committing = True
        try:
            self.session.commit()
        finally:
            self.is_committing = False
        if connection.in_transaction():  # begun on the connection itself, so the session left it open
            connection.commit()

    def _end_savepoints(self) -> None:
        while savepoint := self.session.get_nested_transaction():
            savepoint.commit()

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
