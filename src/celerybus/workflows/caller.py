"""`bus.run` and `bus.result`: the waiting that application code does for a run."""

import asyncio
import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Any, Protocol

from sqlalchemy import Connection

from celerybus.engine.executor.in_caller import CallersExecutor
from celerybus.engine.handler import Registry
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.reporting import Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model import forks
from celerybus.model.errors import BusError
from celerybus.model.settings import Settings
from celerybus.origins import id_of
from celerybus.store import run_results, schema
from celerybus.store.database import Database
from celerybus.store.run_results import Standing
from celerybus.store.tables import Kind
from celerybus.transactions.base import HandlerTransactions, Transaction
from celerybus.workflows import results
from celerybus.workflows.inline import InlineRun
from celerybus.workflows.local_worker import LocalWorker
from celerybus.workflows.start import Start, Startable

_LOCK_PATIENCE = 2.0

Left = Callable[[], float]  # the seconds until a call's timeout


class Parts(Protocol):
    """Of the bus's runtime."""

    app: Any
    handlers: Registry
    closers: list[Callable[[], object]]

    @property
    def settings(self) -> Settings: ...
    @property
    def database(self) -> Database: ...
    @property
    def wake_up_sender(self) -> WakeUpSender: ...
    def own_transaction(self, *, writes: bool = True) -> Transaction: ...
    def handler_transactions(self) -> HandlerTransactions: ...
    def reporter(self) -> Reporter: ...
    def discover(self) -> None: ...


def pauses() -> Iterator[float]:
    """Between two looks at a run that is elsewhere: short at first, since most runs are."""
    return chain((0.002, 0.004, 0.008, 0.015), repeat(0.025, 20), repeat(0.1, 100), repeat(0.25))


def _countdown(timeout: float) -> Left:
    end = time.monotonic() + timeout
    return lambda: max(end - time.monotonic(), 0.0)


class Caller:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._local: LocalWorker | None = None
        self._forget()
        parts.closers.append(self.close)
        forks.in_child_of(self, Caller._forget)
        _callers.add(self)

    def _forget(self) -> None:
        forks.leave_to_parent(self._local)
        self._local, self._making, self._preparing = None, threading.Lock(), threading.Lock()
        self._prepared: set[object] = set()

    def close(self) -> None:
        local, self._local = self._local, None
        if local is not None:
            local.stop()

    # bus.run

    def run(self, start: Start, timeout: float) -> Any:
        call, left = self.inline(start), _countdown(timeout)
        try:
            for pause in pauses():
                future = self._submit(call, start, left)
                if not wait([future], left()).done:
                    self._at_timeout(call, start, future)
                    break
                if (more_in := future.result()) is None or not left():
                    break
                time.sleep(min(pause, more_in, left()))
        finally:
            call.leave()
        return call.result()

    async def arun(self, start: Start, timeout: float) -> Any:
        call, left = self.inline(start), _countdown(timeout)
        try:
            for pause in pauses():
                future = self._submit(call, start, left)
                if not (await asyncio.wait([_awaitable(future)], timeout=left()))[0]:
                    await asyncio.to_thread(self._at_timeout, call, start, future)
                    break
                if (more_in := future.result()) is None or not left():
                    break
                await asyncio.sleep(min(pause, more_in, left()))
        finally:
            call.leave()
        return call.result()

    def inline(self, start: Start) -> InlineRun:
        return InlineRun(start, self._parts.handlers, self._parts.database, self._parts.wake_up_sender)

    def _submit(self, call: InlineRun, start: Start, left: Left) -> "Future[float | None]":
        with self._making:
            while True:
                in_a_worker = self._local is None and self._parts.app.current_worker_task is not None
                self._local = local = self._local or LocalWorker(partial(self._start_executor, in_a_worker))
                if (future := local.submit(partial(self._advance, local, call, start, left))) is not None:
                    return future
                self._local = None

    def _advance(self, local: LocalWorker, call: InlineRun, start: Start, left: Left) -> float | None:
        try:
            if call.id is None:
                self.refuse_under_lock()
                self._prepare(start.workflow)
            return call.advance(local.executor, left)
        finally:
            call.has_tried_to_start.set()

    def _at_timeout(self, call: InlineRun, start: Start, future: "Future[Any]") -> None:
        """Whatever the call has come to, its run exists when this returns."""
        call.leave()
        if call.id is None and future.cancel():  # every thread was busy
            self.refuse_under_lock()
            call.id = self._parts.own_transaction().write(start)
        elif call.id is None:
            call.has_tried_to_start.wait()
            if call.id is None:
                future.result()

    def refuse_under_lock(self) -> None:
        database = self._parts.database
        if not database.has_one_writer:
            return
        patience = _countdown(_LOCK_PATIENCE)
        while not database.takes_writes():
            with database.transaction(writes=False) as connection:
                if not schema.is_current(connection):
                    return
            if not patience():
                raise BusError(
                    f"bus.run cannot begin, because a transaction has {database} locked. If it is this code's, "
                    "commit it first, or use bus.start with its session=. Nothing was started."
                )

    def _prepare(self, workflow: Startable) -> None:
        """As a worker does when it starts, but without migrating."""
        if workflow in self._prepared:
            return
        with self._preparing:
            self._parts.discover()
            registry = self._parts.handlers
            workflows = [each for each in registry if each.kind is Kind.WORKFLOW]
            ids = self._parts.own_transaction().run(lambda on: [id_of(on, registry, each) for each in workflows])
            for each, handler_id in zip(workflows, ids, strict=True):
                each.id = handler_id
            self._prepared.update(workflows)

    def _start_executor(self, in_a_worker: bool) -> CallersExecutor:
        parts = self._parts
        made = CallersExecutor(
            *(parts.database, parts.handler_transactions(), parts.wake_up_sender, PreemptionFlags(), parts.reporter()),
            async_connections=parts.settings.async_connections,
        )
        made.start(names_connections=not in_a_worker)  # there they have the name of the pool process
        return made

    # bus.result

    def result(self, workflow: Startable, run_id: str, timeout: float) -> Any:
        left = _countdown(timeout)
        for pause in pauses():
            standing = self._look(workflow, run_id)
            if results.is_settled(standing) or not left():
                break
            time.sleep(min(pause, left()))
        return results.result_of(workflow, run_id, standing)

    async def aresult(self, workflow: Startable, run_id: str, timeout: float) -> Any:
        left = _countdown(timeout)
        for pause in pauses():
            standing = await asyncio.to_thread(self._look, workflow, run_id)
            if results.is_settled(standing) or not left():
                break
            await asyncio.sleep(min(pause, left()))
        return results.result_of(workflow, run_id, standing)

    def _look(self, workflow: Startable, run_id: str) -> Standing:
        def read(connection: Connection) -> Standing | None:
            return run_results.standing(connection, run_id, [workflow.name, *workflow.options.aliases])

        standing = self._parts.own_transaction(writes=False).run(read)
        if standing is None:
            raise BusError(
                f"There is no run {run_id!r}. It has been pruned, or the transaction that starts it has not committed."
            )
        if standing.step_name is not None or not standing.is_of_workflow:
            its = f"the step {standing.step_name}" if standing.step_name else f"the workflow {standing.workflow}"
            raise BusError(f"{run_id} is a run of {its}, not of the {workflow}.")
        return standing


def _awaitable(future: "Future[Any]") -> "asyncio.Future[Any]":
    made = asyncio.wrap_future(future)
    made.add_done_callback(lambda done: done.cancelled() or done.exception())  # its error is read from `future`
    return made


_callers: "weakref.WeakSet[Caller]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """So that a script's last events are announced, and its attempts counted."""
    for each in list(_callers):
        with suppress(Exception):
            each.close()
