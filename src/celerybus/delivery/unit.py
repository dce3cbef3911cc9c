"""One transaction of a handler: all that it does through `ctx` commits with the engine's mark, or not at all."""

from asyncio import Lock, Semaphore
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.util import await_

from celerybus.store.held import HeldConnection

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine
    from sqlalchemy.orm import Session, SessionTransaction

    from celerybus.delivery.sessions import Sessions

T = TypeVar("T")
Write = Callable[[Connection], Any]


class Unit:
    def __init__(
        self,
        sessions: "Sessions",
        async_engine: "AsyncEngine | None" = None,
        share: Semaphore | None = None,
    ) -> None:
        """An async unit waits for its handler's `share` of the process's connections."""
        given: Any = sessions.open_async(async_engine) if async_engine else sessions.open()
        self.given = given
        self.session: Session = given.sync_session if async_engine else given
        self.engine: Engine = async_engine.sync_engine if async_engine else sessions.engine
        self.session.unit = self
        self.connection: HeldConnection | None = None
        self._share = share
        self._connecting = Lock() if async_engine else None
        self._deferred: list[tuple[SessionTransaction, Write]] | None = None
        self._unreachable = False

    @property
    def broken(self) -> bool:
        """Whether our own database let the handler down, whatever error that turned into."""
        return self._unreachable or (self.connection is not None and self.connection.broken)

    @property
    def touched(self) -> bool:
        return self.connection is not None or self._unreachable or self.session.in_transaction()

    @property
    def has_no_more_to_say(self) -> bool:
        """Whether committing the session will run no further statement, so that the mark can carry the COMMIT."""
        return not self.session.dispatch.before_commit and not self.session.in_nested_transaction()

    def connect(self) -> HeldConnection:
        if self.connection is None and self._connecting:  # a handler may gather several statements
            await_(self._connecting.acquire())
            try:
                return self._connect()
            finally:
                self._connecting.release()
        return self._connect()

    def _connect(self) -> HeldConnection:
        if self.connection is None:
            if self._share:
                await_(self._share.acquire())
            try:
                self.connection = HeldConnection(self.engine)
            except BaseException as error:
                self._unreachable |= isinstance(error, exc.SQLAlchemyError)
                if self._share:
                    self._share.release()
                raise
        return self.connection

    def joined(self) -> Connection:
        """The connection, inside whatever savepoint the handler has open."""
        return self.session.connection(bind_arguments={"bind": self.connect()})

    def defer(self, write: Write) -> None:
        """For an async handler's calls that are not awaited: write at the commit, unless rolled back first."""
        if self._deferred is None:
            self._deferred = []
            event.listen(self.session, "after_soft_rollback", self._forget)
        within = self.session.get_nested_transaction() or self.session.get_transaction() or self.session.begin()
        self._deferred.append((within, write))

    def _forget(self, _session: object, undone: "SessionTransaction") -> None:
        def survives(within: "SessionTransaction | None") -> bool:
            return within is None or (within is not undone and survives(within.parent))

        self._deferred = [(within, write) for within, write in self._deferred or () if survives(within)]

    def commit(self, mark: Callable[[Connection], T]) -> T:
        self.session.flush()
        connection = self.connect()
        if self._deferred or not connection.in_transaction():
            self.joined()
        while self._deferred:
            self._deferred.pop(0)[1](connection)
        if connection.broken:
            raise ConnectionError("The database connection was lost while the handler ran.")
        result = mark(connection)
        connection.holding = False
        try:
            self.session.commit()
            if connection.in_transaction():  # begun on the connection itself, so the session left it open
                connection.commit()
        finally:
            connection.holding = True
        return result

    def discard(self) -> None:
        self.session.rollback()
        if self._deferred:
            self._deferred.clear()
        if self.connection is not None:
            self.connection.discard()

    def close(self) -> None:
        try:
            with suppress(exc.SQLAlchemyError):
                self.session.close()
            if self.connection is not None:
                self.connection.release()
        finally:
            # Ends the reference cycle, and tells a session that outlives its handler.
            self.session.unit = None  # type: ignore[attr-defined]
            if self._share and self.connection is not None:
                self._share.release()
