"""The transaction of an `async def` handler. Django's connections block, so all that uses one is done on a thread."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import sync_to_async
from sqlalchemy import Connection

from celerybus.django.async_calls import loop_of_call
from celerybus.django.transaction import OnDjango, Parts
from celerybus.django.wrapper import open_savepoints
from celerybus.store.backends.borrowed import running_loop
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.sqlalchemy_internals import await_, greenlet_spawn
from celerybus.transactions.base import ConnectionShare, Pager, Write

T = TypeVar("T")


def threads_for_endings() -> ThreadPoolExecutor:
    """It makes one only when all are busy. A commit must never wait behind another that is waiting for its locks."""
    return ThreadPoolExecutor(sys.maxsize, "celerybus commit")


class _Deferred(NamedTuple):
    write: Write[object]
    savepoints: tuple[str, ...]


class AsyncOnDjango(OnDjango):
    _turn: "asyncio.Future[object] | None" = None  # the wait for a share of the process's connections

    def __init__(self, parts: Parts, threads: ThreadPoolExecutor, share: ConnectionShare | None) -> None:
        super().__init__(parts)
        self._threads, self._loops_share = threads, share
        self._loop = running_loop() or loop_of_call.get()
        self._deferred: list[_Deferred] = []

    @property
    def may_block(self) -> bool:
        return running_loop() is None

    @property
    def touched(self) -> bool:
        return super().touched or bool(self._deferred)

    @property
    def met_an_outage(self) -> bool:
        if self._refusal is None and not (self.connection and self.connection.trouble):
            return False
        return self._on_thread(lambda: super(AsyncOnDjango, self).met_an_outage)

    # Threads

    def in_turn(self, work: Callable[[], T]) -> T:
        """During the call, on its thread: so never in the midst of an atomic() block of another of its tasks."""
        if self.may_block:
            return work()
        if self._loops_share is not None:
            await_(self._wait_for_turn())
        return await_(sync_to_async(work)()) if loop_of_call.get() else self._on_thread(work)

    def _on_thread(self, work: Callable[[], T]) -> T:
        return work() if self.may_block else await_(asyncio.shield(self._start(work)))

    def _start(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._threads.submit(copy_context().run, work))

    # Its share of the connections

    async def _wait_for_turn(self) -> None:
        if self._loops_share is not None and not self._is_over:
            self._turn = self._turn or asyncio.ensure_future(greenlet_spawn(self._loops_share.take))
            await asyncio.shield(self._turn)

    def _require_turn(self) -> None:
        if self._loops_share is not None and self._loop is not None and not (self._turn and self._turn.done()):
            asyncio.run_coroutine_threadsafe(self._wait_for_turn(), self._loop).result()

    def _end_turn(self, _closing: object = None) -> None:
        def release(turn: "asyncio.Future[object]") -> None:
            if not turn.cancelled() and self._loops_share is not None:
                self._loops_share.release()

        if self._turn is not None:
            self._turn.add_done_callback(release)

    def open(self) -> HandlerConnection:
        self._require_turn()
        return super().open()

    # Writes that are not awaited

    def write_at_commit(self, write: Write[object]) -> None:
        self._deferred.append(_Deferred(write, open_savepoints.get()))

    def note_rollback_to(self, savepoint: str) -> None:
        for each in [each for each in self._deferred if savepoint in each.savepoints]:
            self._deferred.remove(each)

    def _write_deferred(self) -> None:
        while self._deferred:
            self.write(self._deferred.pop(0).write)

    # The rest is as in a `def` handler

    def pager(self, query: object, key: object) -> Pager:
        return _AsyncPager(super().pager(query, key), self)

    def run(self, work: Callable[[Connection], T]) -> T:
        return self.in_turn(partial(super().run, work))

    def write(self, write: Write[T]) -> T:
        return self.in_turn(partial(super().write, write))

    def commit(self, mark: Callable[[Connection], T]) -> T:
        return self.in_turn(partial(super().commit, mark))

    def roll_back(self) -> None:
        self._deferred.clear()
        self.in_turn(super().roll_back)

    def close(self) -> None:
        self._is_over = True
        if self.may_block or (self._turn is None and self.connection is None and not self._others):
            super().close()
            return
        if self._turn is not None:
            self._turn.cancel()
        closing = self._start(super().close)
        closing.add_done_callback(self._end_turn)
        await_(asyncio.shield(closing))


class _AsyncPager(NamedTuple):
    pager: Pager
    transaction: AsyncOnDjango

    def fingerprint(self) -> str:
        return self.pager.fingerprint()

    def refuse_null_keys(self) -> None:
        self.transaction.in_turn(self.pager.refuse_null_keys)

    def page(self, after: list[Any] | None, size: int) -> tuple[Sequence[Any], list[Any] | None]:
        return self.transaction.in_turn(partial(self.pager.page, after, size))
