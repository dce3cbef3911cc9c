"""The threads and the heartbeat that `bus.run` needs in a process. All its calls share them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.in_caller import CallersExecutor

T = TypeVar("T")

THREADS = 32  # and so the most connections that runs take in one process
_IDLE = 20.0  # seconds, after which it ends them all


class LocalWorker:
    """Steps run on its threads, and not the caller's.

    So a call can return at its timeout, and no step meets the connection or the event loop of the caller's thread.
    """

    def __init__(self, start_executor: Callable[[], CallersExecutor]) -> None:
        self._start_executor = start_executor
        self._executor: CallersExecutor | None = None
        self._threads = ThreadPoolExecutor(THREADS, "celerybus run")
        self._under_way, self._used_at = 0, time.monotonic()
        self._has_stopped = False
        self._counting, self._starting = threading.Lock(), threading.Lock()
        self._timer = BackgroundLoop("idle timer of bus.run", self._stop_if_idle, first_after=_IDLE).start()

    def submit(self, work: Callable[[], T]) -> Future[T] | None:
        """None if it has stopped."""
        with self._counting:
            if self._has_stopped:
                return None
            future = self._threads.submit(work)
            self._under_way += 1
        future.add_done_callback(self._count_off)
        return future

    def _count_off(self, _future: object) -> None:
        with self._counting:
            self._under_way, self._used_at = self._under_way - 1, time.monotonic()

    @property
    def executor(self) -> CallersExecutor:
        with self._starting:
            self._executor = self._executor or self._start_executor()
            return self._executor

    def _stop_if_idle(self) -> float:
        with self._counting:
            is_idle = not self._under_way and time.monotonic() - self._used_at > _IDLE
            self._has_stopped |= is_idle
        if is_idle:
            self.stop()
        return _IDLE / 4

    def stop(self) -> None:
        """Waits for the steps that are under way."""
        with self._counting:
            self._has_stopped = True
        self._timer.ask_to_stop()
        with self._starting:
            executor, self._executor = self._executor, None
        if executor is not None:
            executor.host.told_to_stop = True
        self._threads.shutdown()
        for each in filter(None, [executor, self._executor]):
            each.stop()
