"""The one lasting event loop of a process, on a thread of its own."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context, copy_context
from typing import TypeVar

from sqlalchemy.util import greenlet_spawn

from celerybus.store.database import Database

T = TypeVar("T")


class Loop:
    def __init__(self, database: Database, connections: int) -> None:
        self.engine = database.async_engine(connections)
        # No handler gets all the connections, so one that hangs while it holds them hurts only itself.
        self.shares: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(max(1, connections * 2 // 5))
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="celerybus event loop", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(function, context=Context())

    def thread_running(self, task: object) -> int | None:
        """The loop's thread, if it is inside this task right now."""
        return self._thread.ident if task is not None and asyncio.current_task(self._loop) is task else None

    def run(self, body: Callable[[], T]) -> T:
        """From another thread: run `body` in a greenlet on the loop. An interrupt here cancels it there."""
        outcome: Future[T] = Future()
        tasks: list[asyncio.Task[None]] = []

        def capture() -> None:
            try:
                outcome.set_result(body())
            except BaseException as error:
                outcome.set_exception(error)

        self._loop.call_soon_threadsafe(
            lambda: tasks.append(asyncio.create_task(greenlet_spawn(capture))), context=copy_context()
        )
        try:
            while not wait([outcome], timeout=0.2).done:  # in short waits, which an interrupt can get between
                pass
        except BaseException:
            self.call(lambda: tasks[0].cancel())
            wait([outcome])
            raise
        return outcome.result()

    def drop_connections(self) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self.engine.dispose(), self._loop)

    def close(self) -> None:
        self.drop_connections().result(timeout=5)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(timeout=2)
        self._loop.close()
