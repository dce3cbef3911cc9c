"""The one lasting event loop of a process, on a thread of its own."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from celerybus.engine.activity import Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.isolation import clean_context
from celerybus.store.database import Database
from celerybus.store.sqlalchemy_internals import await_, greenlet_spawn

T = TypeVar("T")

_IDLE = 3.0
_BLOCKING = 0.25  # seconds without an await

# Tasks inherit it, so those that a handler starts count as its own.
_attempt: ContextVar[Attempt] = ContextVar("celerybus attempt")


class _WatchedLoop(asyncio.SelectorEventLoop):
    """Knows whose code it is running. Each step of a task is scheduled by `call_soon`, with the task's context."""

    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self._display = activity.event_loop
        self.inside: tuple[Attempt, float] | None = None  # and since when
        self.blocked_by: tuple[Attempt, float] | None = None  # and until when

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        if context is not None and (attempt := context.get(_attempt)) is not None:
            return super().call_soon(self._step, attempt, callback, args, context=context)
        return super().call_soon(callback, *args, context=context)

    def _step(self, attempt: Attempt, callback: Callable[..., object], args: tuple[object, ...]) -> None:
        began = time.perf_counter()
        self.inside = attempt, began
        # A task may outlive the call that started it, and must not block the loop for ever either.
        attempt.show_in(self._display, min(attempt.deadline, began + attempt.retry.time_limit))
        try:
            callback(*args)
        finally:
            if (ended := time.perf_counter()) - began > _BLOCKING:
                self.blocked_by = attempt, ended
            self._display.clear()
            self.inside = None


class _Connections(asyncio.Semaphore):
    in_use = 0


class ConnectionShare:
    """An attempt's turn at the process's connections. The wait for one does not count against its time limit."""

    def __init__(self, attempt: Attempt, of_handler: asyncio.Semaphore, of_process: _Connections) -> None:
        self._attempt, self._of_handler, self._of_process = attempt, of_handler, of_process

    def take(self) -> None:
        await_(self._acquire())

    async def _acquire(self) -> None:
        with self._attempt.off_the_clock():
            await self._of_handler.acquire()
            try:
                await self._of_process.acquire()
            except BaseException:
                self._of_handler.release()
                raise
        self._of_process.in_use += 1

    def release(self) -> None:
        self._of_process.in_use -= 1
        self._of_process.release()
        self._of_handler.release()


class EventLoop:
    def __init__(self, database: Database, connections: int, activity: Activity) -> None:
        self.engine = database.async_engine(connections)
        self._connections = _Connections(connections)
        # No handler gets all the connections, so one that hangs while it holds them hurts only itself.
        self._shares: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(max(1, connections * 2 // 5))
        )
        self._activity = activity
        self._calls: set[Attempt] = set()
        self._closing = False
        self._used_at: float | None = None  # when a connection was last wanted, if any may be open
        self._loop = _WatchedLoop(activity)
        self._thread = threading.Thread(target=self._keep_running, name="celerybus event loop", daemon=True)
        self._thread.start()

    def _keep_running(self) -> None:
        """asyncio stops at a task's `sys.exit()`, and a handler may call `stop()`. The others' calls go on."""
        self._activity.event_loop.bind_to_this_thread()
        while not self._closing:
            with suppress(BaseException):
                self._loop.run_forever()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def share_for(self, attempt: Attempt) -> ConnectionShare:
        self._used_at = time.monotonic()
        return ConnectionShare(attempt, self._shares[attempt.handler.id], self._connections)

    def call(self, function: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(function, context=Context())

    def start(self, attempt: Attempt, call: Coroutine[Any, Any, None], on_end: Callable[[], None]) -> None:
        """On the loop: begin an async handler's call, in a context of its own."""

        def ended(_task: object) -> None:
            self._count(attempt, -1)
            on_end()

        context = Context()
        context.run(_attempt.set, attempt)
        self._count(attempt, +1)
        attempt.task = self._loop.create_task(call, context=context)
        attempt.task.add_done_callback(ended, context=Context())

    def _count(self, attempt: Attempt, change: int) -> None:
        (self._calls.add if change > 0 else self._calls.discard)(attempt)
        self._activity.count_async_calls(change)
        if len(self._calls) <= 1 or attempt.timed_out:
            self.show_first_due()

    def show_first_due(self) -> None:
        if first := min(self._calls.copy(), key=lambda attempt: attempt.deadline, default=None):
            first.show_in(self._activity.first_due, first.deadline)
        else:
            self._activity.first_due.clear()

    def blocker(self, since: float) -> Attempt | None:
        """The call that has kept the loop from the others, at some time after `since`."""
        inside, earlier = self._loop.inside, self._loop.blocked_by
        if inside and time.perf_counter() - inside[1] > _BLOCKING:
            return inside[0]
        return earlier[0] if earlier and earlier[1] > since else None

    def thread_running(self, attempt: Attempt) -> int | None:
        """The loop's thread, if it is inside this call's code right now."""
        inside = self._loop.inside
        return self._thread.ident if inside and inside[0] is attempt else None

    def run(self, body: Callable[[], T], attempt: Attempt) -> T:
        """Run `body` in a greenlet on the loop, in a context of its own. An interrupt here cancels it there."""
        if self.is_current:
            return await_(asyncio.create_task(greenlet_spawn(body), context=clean_context()))
        outcome: Future[tuple[Any, BaseException | None]] = Future()
        tasks: list[asyncio.Task[None]] = []

        def capture() -> None:
            try:
                outcome.set_result((body(), None))
            except BaseException as error:
                outcome.set_result((None, error))  # `set_exception` would overlook an error that is falsy

        def if_never_begun(_task: object) -> None:
            if not outcome.done():
                outcome.set_result((None, asyncio.CancelledError()))

        def begin() -> None:
            tasks.append(asyncio.create_task(greenlet_spawn(capture)))
            tasks[0].add_done_callback(if_never_begun)

        context = clean_context()
        context.run(_attempt.set, attempt)
        self._loop.call_soon_threadsafe(begin, context=context)
        try:
            while not wait([outcome], timeout=0.2).done:  # in short waits, which an interrupt can get between
                pass
        except BaseException:
            self.call(lambda: tasks[0].cancel())
            wait([outcome])
            raise
        result: T
        result, error = outcome.result()
        if error is not None:
            raise error
        return result

    def drop_connections(self) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._renew_pool(), self._loop)

    async def _renew_pool(self) -> None:
        """The new pool comes first: a call that met the old one while it was closing could wait on it for ever."""
        old = self.engine.pool
        await self.engine.dispose(close=False)
        await greenlet_spawn(old.dispose)

    def drop_idle_connections(self) -> None:
        """Every process may have run a burst of async calls, and a server takes only so many connections."""
        if self._used_at is not None and time.monotonic() - self._used_at > _IDLE:
            self.call(self._drop_unless_in_use)

    def _drop_unless_in_use(self) -> None:
        if not self._connections.in_use:
            self._used_at = None
            self.drop_connections()

    def close(self) -> None:
        self.drop_connections().result(timeout=5)
        self._closing = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(timeout=2)
        self._loop.close()
