"""Chooses the transaction that application code's emits, notifications and starts are written in."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from sqlalchemy import Connection

from celerybus.context import Context, current
from celerybus.engine.declarations import Declarations
from celerybus.events.emit import Emits
from celerybus.model.errors import BusError
from celerybus.origins import Origin
from celerybus.transactions.base import Transaction, Write
from celerybus.transactions.caller import OwnTransaction

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
    from sqlalchemy.orm import Session, scoped_session

T = TypeVar("T")

SyncSession: TypeAlias = "Session | scoped_session[Any] | Connection | None"
AnyAsyncSession: TypeAlias = "AsyncSession | async_scoped_session[Any] | AsyncConnection | None"


class Writer:
    """The caller's session if one is given; else the running handler's transaction; else Django's, or a new one."""

    def __init__(
        self,
        declared: Declarations,
        transaction_for: Callable[..., Transaction],
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = asyncio.to_thread,
    ) -> None:
        """`transaction_for(session, writes=)` gives that session's transaction, or with None the one to use instead."""
        self._declared, self._transaction_for, self._in_thread = declared, transaction_for, in_thread
        self._has_own_transactions = False  # known only once one is made, which imports and reads

    @property
    def context(self) -> Context | None:
        """That of the handler which is calling, if it is one of this bus."""
        context = current.get()
        return context if context and not context._ended and context._declared is self._declared else None

    @property
    def origin(self) -> Origin | None:
        return context._origin if (context := self.context) else None

    def _handler_for(self, session: object) -> Context | None:
        """The calling handler, unless it has passed another session than its own."""
        if (context := self.context) is None or session is None:
            return context
        transaction = context._attempt.transaction
        return context if transaction and session is transaction.user_session else None

    def write(self, write: Write[T], session: SyncSession) -> T:
        if context := self._handler_for(session):
            if context._attempt.is_async and (transaction := context._transaction()).may_block:
                return transaction.write(write)
            with context._attempt.lock:
                return context._write(write)
        return self._write_in(self._transaction_for(session), write)

    def _write_in(self, transaction: Transaction, write: Write[T]) -> T:
        # A handler's emit must first be checked for a loop.
        if isinstance(write, Emits) and self.context is None and transaction.emit_at_once(write.new):
            self._has_own_transactions |= isinstance(transaction, OwnTransaction)
            return _inserted(transaction, write)
        return transaction.write(write)

    async def awrite(self, write: Write[T], session: AnyAsyncSession) -> T:
        if context := self._handler_for(session):
            return await context._awrite(write)
        if session is not None:
            return await _run_sync(session, lambda inner: self._write_in(self._transaction_for(inner), write))
        if self._has_own_transactions and isinstance(write, Emits) and len(write.new) == 1:
            transaction = self._transaction_for(None)
            if await transaction.aemit_at_once(write.new[0]):
                return _inserted(transaction, write)
        answer: T = await self._in_thread(lambda: self.write(write, None))
        return answer

    def read(self, query: Callable[[Connection], T], session: SyncSession) -> T:
        if session is None and (context := self.context) and not context._attempt.is_async:
            return context._transaction().run(query)
        return self._transaction_for(session, writes=False).run(query)

    async def aread(self, query: Callable[[Connection], T], session: AnyAsyncSession) -> T:
        if session is not None:
            return await _run_sync(session, lambda inner: self.read(query, inner))
        if context := self.context:
            return await context._aread(query)
        answer: T = await self._in_thread(lambda: self.read(query, None))
        return answer


def _inserted(transaction: Transaction, emits: Emits) -> list[str]:
    if emits.new and (lane := emits.lane) is not None:
        transaction.wake_after_commit(lane)
    return [event.id for event in emits.new]


async def _run_sync(session: Any, work: Callable[[Any], T]) -> T:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

    if isinstance(session, async_scoped_session):
        session = session()
    if not isinstance(session, AsyncSession | AsyncConnection):
        raise BusError(
            f"The async forms take an AsyncSession or AsyncConnection, not {type(session).__name__}. "
            "With a sync session, use the plain form, such as `bus.emit(...)`."
        )
    return await session.run_sync(work)
