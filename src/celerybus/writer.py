"""Chooses the transaction that application code's emits, notifications and starts are written in."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from sqlalchemy import Connection

from celerybus.context import Context, current
from celerybus.events.emit import Emits
from celerybus.model.errors import BusError
from celerybus.origins import Origin, Write
from celerybus.runtime import Runtime
from celerybus.store import events

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
    from sqlalchemy.orm import Session, scoped_session

T = TypeVar("T")

SyncSession: TypeAlias = "Session | scoped_session[Any] | Connection | None"
AnyAsyncSession: TypeAlias = "AsyncSession | async_scoped_session[Any] | AsyncConnection | None"


class Writer:
    """The caller's session if one is given; else the running handler's transaction; else one of its own."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def context(self) -> Context | None:
        context = current.get()
        if context is None or context._ended or context._runtime is not self._runtime:
            return None
        return context

    @property
    def origin(self) -> Origin | None:
        return context._origin if (context := self.context) else None

    def write(self, write: Write[T], session: SyncSession) -> T:
        context = self.context
        if context and (session is None or session is getattr(context._attempt.unit, "given", None)):
            return context._write(write)
        if session is not None:
            return self._write_in(write, session)
        if isinstance(write, Emits) and self._emitted_at_once(write):
            return [event.id for event in write.new]
        with self._runtime.callers.own_transaction() as connection:
            answer, lane = write.to(connection)
        if lane is not None:
            self._runtime.wake_up_sender.later(lane)
        return answer

    def _write_in(self, write: Write[T], session: object) -> T:
        runtime = self._runtime
        connection = runtime.callers.connection_of(session)
        if (
            isinstance(write, Emits)
            and self.context is None
            and events.insert_for_caller(runtime.callers, connection, write.new)
        ):
            if (lane := write.lane) is not None:
                runtime.wake_up_sender.after_commit(connection, lane)
            return [event.id for event in write.new]
        return runtime.write(write.to, connection)

    def _emitted_at_once(self, emits: Emits) -> bool:
        if not emits.new:
            return True
        if events.insert_at_once(self._runtime.callers, emits.new) != len(emits.new):
            return False
        if (lane := emits.lane) is not None:
            self._runtime.wake_up_sender.later(lane)
        return True

    async def awrite(self, write: Write[T], session: AnyAsyncSession) -> T:
        context = self.context
        if context and (session is None or session is getattr(context._attempt.unit, "given", None)):
            return await context._awrite(write)
        if session is not None:
            return await _run_sync(session, lambda inner: self._write_in(write, inner))
        return await asyncio.to_thread(self.write, write, None)

    def read(self, query: Callable[[Connection], T], session: SyncSession) -> T:
        if session is not None:
            return self._runtime.read(query, self._runtime.callers.connection_of(session))
        if (context := self.context) and not context._attempt.is_async:
            return self._runtime.read(query, context._connection())
        with self._runtime.callers.own_transaction(writes=False) as connection:
            return query(connection)

    async def aread(self, query: Callable[[Connection], T], session: AnyAsyncSession) -> T:
        if session is not None:
            return await _run_sync(session, lambda inner: self.read(query, inner))
        if context := self.context:
            return await context._in_turn(lambda connection: self._runtime.read(query, connection))
        return await asyncio.to_thread(self.read, query, None)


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
