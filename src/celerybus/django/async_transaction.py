"""The transaction of an `async def` handler. Django's connections block, so all that uses one is done on a thread."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from sqlalchemy import Connection

from celerybus.django.async_calls import loop_of_call
from celerybus.django.internals import Wrapper
from celerybus.django.transaction import OnDjango, Parts
from celerybus.store.backends.borrowed import running_loop
from celerybus.store.sqlalchemy_internals import await_, greenlet_spawn
from celerybus.transactions.base import ConnectionShare, Pager, Write

T = TypeVar("T")


def threads_for_endings() -> ThreadPoolExecutor:
    """It makes one only when all are busy. A commit must never wait behind another that is waiting for its locks."""
    return ThreadPoolExecutor(sys.maxsize, "celerybus commit")


class AsyncOnDjango(OnDjango):
    _taking_share: "asyncio.Future[None] | None" = None

    def __init__(self, parts: Parts, threads: ThreadPoolExecutor, share: ConnectionShare | None) -> None:
        super().__init__(parts, share)
        self._threads = threads
        self._loop = running_loop() or loop_of_call.get()

    @property
    def may_block(self) -> bool:
        return running_loop() is None

    @property
    def met_an_outage(self) -> bool:
        if self._refusal is None and not (self.connection and self.connection.trouble):
            return False
        return self._on_any_thread(lambda: super(AsyncOnDjango, self).met_an_outage)

    # Threads

    def off_the_loop(self, work: Callable[[], T]) -> T:
        """On the call's own thread while the call lasts, in the order of its `sync_to_async` calls."""
        if self.may_block:
            return work()
        if self._calls_share is not None:
            await_(self._wait_for_share())
        return await_(sync_to_async(work)()) if loop_of_call.get() else self._on_any_thread(work)

    def _on_any_thread(self, work: Callable[[], T]) -> T:
        return work() if self.may_block else await_(asyncio.shield(self._start(work)))

    def _start(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._threads.submit(copy_context().run, work))

    # Its share of the connections, which only the event loop may take and release

    async def _wait_for_share(self) -> None:
        if self._calls_share is not None and not self._is_over:
            self._taking_share = self._taking_share or asyncio.ensure_future(greenlet_spawn(self._calls_share.take))
            await asyncio.shield(self._taking_share)

    def _take_share(self) -> None:
        if not self.may_block:  # DJANGO_ALLOW_ASYNC_UNSAFE has let it come this far
            raise SynchronousOnlyOperation("A query on the event loop would stop every async handler. Await it.")
        has_it = self._taking_share is not None and self._taking_share.done()
        if self._calls_share is not None and self._loop is not None and not has_it:
            asyncio.run_coroutine_threadsafe(self._wait_for_share(), self._loop).result()

    def _release_share(self, _closing: object) -> None:
        def release(taking: "asyncio.Future[None]") -> None:
            if not taking.cancelled() and self._calls_share is not None:
                self._calls_share.release()

        if self._taking_share is not None:
            self._taking_share.add_done_callback(release)

    # The rest is as in a `def` handler

    def wrapper_for(self, alias: str) -> Wrapper | None:
        """On the event loop Django refuses to query, so there any wrapper will do for another database."""
        return super().wrapper_for(alias) if self.may_block or alias == self._parts.alias else None

    def pager(self, query: object, key: object) -> Pager:
        return _AsyncPager(super().pager(query, key), self)

    def run(self, work: Callable[[Connection], T]) -> T:
        return self.off_the_loop(partial(super().run, work))

    def write(self, write: Write[T]) -> T:
        def wait_and_write() -> T:
            with nullcontext() if self._is_marking else self.exclusively():
                return super(AsyncOnDjango, self).write(write)

        return self.off_the_loop(wait_and_write)

    def commit(self, mark: Callable[[Connection], T]) -> T:
        return self.off_the_loop(partial(super().commit, mark))

    def roll_back(self) -> None:
        self.off_the_loop(super().roll_back)

    def close(self) -> None:
        self._is_over = True
        if self.may_block or not (self._taking_share or self.connection or self._other_databases):
            super().close()
            return
        if self._taking_share is not None:
            self._taking_share.cancel()
        closing = self._start(super().close)
        closing.add_done_callback(self._release_share)
        await_(asyncio.shield(closing))


class _AsyncPager(NamedTuple):
    pager: Pager
    transaction: AsyncOnDjango

    def fingerprint(self) -> str:
        return self.pager.fingerprint()

    def refuse_null_keys(self) -> None:
        self.transaction.off_the_loop(self.pager.refuse_null_keys)

    def page(self, after: list[Any] | None, size: int) -> tuple[Sequence[Any], list[Any] | None]:
        return self.transaction.off_the_loop(partial(self.pager.page, after, size))
