"""Stands in for a pool process in a test."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy.ext.asyncio import AsyncEngine

from celerybus.engine.attempt import Attempt
from celerybus.engine.isolation import clean_context
from celerybus.model.raised import is_a
from celerybus.store.sqlalchemy_internals import greenlet_spawn
from celerybus.testing.crashes import Crashes
from celerybus.transactions.base import HandlerTransaction, HandlerTransactions

T = TypeVar("T")


class TestHost:
    """Runs async handlers on the loop of the test that awaits them, or else on one that lasts as long as the test."""

    stopping = False

    def __init__(self, transactions: HandlerTransactions, engine: AsyncEngine, crashes: Crashes) -> None:
        self._transactions, self.engine, self._crashes = transactions, engine, crashes
        self.pid = os.getpid()
        self.awaiting: asyncio.AbstractEventLoop | None = None
        self._own = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def is_shutdown(self, error: BaseException) -> bool:
        """Ctrl-C ends the test."""
        return is_a(error, KeyboardInterrupt)

    def begin_transaction(self, attempt: Attempt) -> HandlerTransaction:
        made = self._transactions.begin_async(self.engine, None) if attempt.is_async else self._transactions.begin()
        return self._crashes.armed(made, attempt)

    @property
    def is_on_event_loop(self) -> bool:
        return _has_a_running_loop()

    def run_on_event_loop(self, body: Callable[[], T], attempt: Attempt | None = None) -> T:
        if self.awaiting is not None:
            return asyncio.run_coroutine_threadsafe(greenlet_spawn(body), self.awaiting).result()
        return off_any_loop(lambda: self._own.run(greenlet_spawn(body), context=clean_context()))

    def close(self) -> None:
        off_any_loop(self._own.close)


def _has_a_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def off_any_loop(work: Callable[[], T]) -> T:
    if not _has_a_running_loop():
        return work()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
