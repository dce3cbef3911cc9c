"""`bus.run` and `bus.result` in a test: on the test's worker, and on the clock that `advance` moves."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from celerybus.store.sql import clock
from celerybus.testing.sandbox import Sandbox
from celerybus.workflows.caller import Caller
from celerybus.workflows.start import Start, Startable

T = TypeVar("T")


async def off_the_loop(sandbox: Sandbox, work: Callable[[], T]) -> T:
    """Async handlers then run on the caller's own event loop."""
    host = sandbox.worker.host
    host.awaiting = asyncio.get_running_loop()
    try:
        return await asyncio.to_thread(work)
    finally:
        host.awaiting = None


class TestCaller(Caller):
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._parts = sandbox, sandbox.runtime
        self._one_at_a_time = asyncio.Lock()

    def run(self, start: Start, timeout: float) -> Any:
        self.refuse_under_lock()
        self._sandbox.take_in_handlers()
        call, worker, end = self.inline(start), self._sandbox.worker, clock.offset + timeout

        def left() -> float:
            return max(end - clock.offset, 0.0)

        worker.report_to_hooks()
        worker.crashes.on_strike = call.leave
        try:
            while (more_in := call.advance(worker, left)) is not None and more_in < left():
                worker.pause(more_in)
        finally:
            worker.crashes.on_strike, worker.crashes.has_struck = None, False
        return call.result()

    async def arun(self, start: Start, timeout: float) -> Any:
        async with self._one_at_a_time:
            return await off_the_loop(self._sandbox, lambda: self.run(start, timeout))

    # Nothing runs until the test says so, so there is nothing to wait for.

    def result(self, workflow: Startable, run_id: str, timeout: float) -> Any:
        return super().result(workflow, run_id, 0.0)

    async def aresult(self, workflow: Startable, run_id: str, timeout: float) -> Any:
        return await super().aresult(workflow, run_id, 0.0)
