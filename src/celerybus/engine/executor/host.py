"""What a pool process gives the attempts that run in it."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from celerybus.engine.attempt import Attempt
from celerybus.engine.executor.event_loop import EventLoop
from celerybus.engine.executor.thread_connections import ThreadConnections, ThreadShare
from celerybus.engine.preemption import PreemptionFlags
from celerybus.model.raised import is_a
from celerybus.transactions.base import HandlerTransaction, HandlerTransactions

T = TypeVar("T")


class ProcessHost:
    def __init__(
        self,
        transactions: HandlerTransactions,
        preemption: PreemptionFlags,
        start_loop: Callable[[], EventLoop],
        thread_connections: ThreadConnections,
    ) -> None:
        self._transactions, self._preemption, self._start_loop = transactions, preemption, start_loop
        self.thread_connections = thread_connections
        self.pid = os.getpid()
        self.told_to_stop = False  # by a signal to this process, as against its worker
        self.started_loop: EventLoop | None = None
        self._starting = threading.Lock()

    @property
    def stopping(self) -> bool:
        return self.told_to_stop or self._preemption.stopping

    def is_shutdown(self, error: BaseException) -> bool:
        """As against a handler that calls `sys.exit()` or raises KeyboardInterrupt itself, which is just a failure."""
        return self.stopping and is_a(error, SystemExit, KeyboardInterrupt)

    @property
    def event_loop(self) -> EventLoop:
        if self.started_loop is None:
            with self._starting:
                self.started_loop = self.started_loop or self._start_loop()
        return self.started_loop

    @property
    def is_on_event_loop(self) -> bool:
        return self.event_loop.is_current

    def run_on_event_loop(self, body: Callable[[], T], attempt: Attempt) -> T:
        return self.event_loop.run(body, attempt)

    def begin_transaction(self, attempt: Attempt) -> HandlerTransaction:
        if attempt.is_async:
            return self._transactions.begin_async(self.event_loop.engine, self.event_loop.share_for(attempt))
        return self._transactions.begin(ThreadShare(self.thread_connections, attempt) if attempt.thread else None)

    def drop_connections(self) -> None:
        """Those that wait in pools."""
        self._transactions.drop_connections()
        if self.started_loop:
            self.started_loop.drop_connections()
