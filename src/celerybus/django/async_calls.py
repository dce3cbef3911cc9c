"""Gives each async call a thread of its own for `sync_to_async`, and so for the ORM.

On the one thread that Django would use for all, a call that waits for another's row lock would keep that other from
ever committing.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext

from celerybus.engine import isolation

T = TypeVar("T")

# The event loop of the async call that the running code belongs to, on whichever thread that is.
loop_of_call: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("celerybus loop", default=None)


class _ThreadOnDemand(Executor):
    _thread: ThreadPoolExecutor | None = None

    def submit(self, work: Callable[..., T], /, *args: Any, **named: Any) -> Future[T]:
        self._thread = self._thread or ThreadPoolExecutor(1, "celerybus call")
        return self._thread.submit(work, *args, **named)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait, cancel_futures=cancel_futures)


def install() -> None:
    if _on_own_thread not in isolation.async_scopes:
        isolation.async_scopes.append(_on_own_thread)


async def _on_own_thread(call: Awaitable[T]) -> T:
    thread, token = _ThreadOnDemand(), loop_of_call.set(asyncio.get_running_loop())
    try:
        async with ThreadSensitiveContext(executor=thread):
            return await call
    finally:
        loop_of_call.reset(token)
        thread.shutdown(wait=False)
