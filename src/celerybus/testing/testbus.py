"""What a test holds."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from pydantic import BaseModel
from sqlalchemy import Engine, exc

from celerybus.bus import Bus
from celerybus.channels.templates import Rendered
from celerybus.engine.reporting import Failure
from celerybus.model import payloads
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.events import Event
from celerybus.model.names import matches
from celerybus.notifications.notification import Notification
from celerybus.operations.schedules import record as schedule_record
from celerybus.operations.values import ScheduleRecord
from celerybus.store import for_tests, ticks
from celerybus.store.for_tests import RunState
from celerybus.store.outages import brief
from celerybus.store.schedules import everything as all_schedules
from celerybus.store.tables import Kind
from celerybus.testing.caller import TestCaller, off_the_loop
from celerybus.testing.sandbox import Sandbox, Target
from celerybus.testing.timeline import Timeline
from celerybus.workflows.typed import name_of

T = TypeVar("T")
P = ParamSpec("P")
Model = TypeVar("Model", bound=BaseModel)
Named = Callable[..., object] | str  # a handler's function, or its name


def _awaitable(
    method: Callable[Concatenate["TestBus", P], T],
) -> Callable[Concatenate["TestBus", P], Coroutine[Any, Any, T]]:
    async def awaitable(self: "TestBus", /, *args: P.args, **options: P.kwargs) -> T:
        return await off_the_loop(self._sandbox, lambda: method(self, *args, **options))

    return awaitable


class TestBus:
    """Within its `with` block the bus has no broker and no real channel, and nothing runs until the test says so.

    It is on a temporary SQLite file; or, given a connection, inside its transaction; or, given a URL or an engine,
    inside a transaction that is rolled back at the end.
    """

    __test__ = False  # pytest would collect it by its name

    def __init__(self, bus: Bus, database: Target = None) -> None:
        self.bus, self._place = bus, database

    def __enter__(self) -> Self:
        self._sandbox = Sandbox(self.bus.runtime, self._place, None)
        return self._with_own_caller()

    async def __aenter__(self) -> Self:
        self._sandbox = await asyncio.to_thread(Sandbox, self.bus.runtime, self._place, asyncio.get_running_loop())
        return self._with_own_caller()

    def _with_own_caller(self) -> Self:
        self._usual_caller, self.bus._caller = self.bus._caller, TestCaller(self._sandbox)
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self.bus._caller = self._usual_caller
        self._sandbox.close()
        if (planned := self._sandbox.worker.crashes.planned) and raised is None:
            raise BusError(f"No step named {planned[0][0]!r} ran, so the crash after it never happened.")

    async def __aexit__(self, *details: object) -> None:
        await asyncio.to_thread(self.__exit__, *details)

    # Looking

    @property
    def engine(self) -> Engine:
        """On the test's database."""
        return self._sandbox.database.engine

    @property
    def now(self) -> datetime:
        """The bus's time, which `advance` moves."""
        with self._sandbox.database.transaction(writes=False) as connection:
            return for_tests.now(connection)

    @overload
    def emitted(self, which: type[Model], /) -> list[Event[Model]]: ...
    @overload
    def emitted(self, which: str = "*", /) -> list[Event[Any]]: ...
    def emitted(self, which: type[BaseModel] | str = "*", /) -> list[Event[Any]]:
        """The committed events of a model, name or pattern, oldest first."""
        catalog = self.bus.runtime.catalog
        pattern = which if isinstance(which, str) else catalog.declaration_of(which).name
        with self._sandbox.database.transaction(writes=False) as connection:
            rows = [row for row in for_tests.all_events(connection) if matches(pattern, row.name)]
        return [self._event(row) for row in rows]

    def _event(self, row: Any) -> Event[Any]:
        data, metadata = payloads.decode(row.payload), payloads.decode(row.metadata or "{}")
        if declaration := self.bus.runtime.catalog.by_name.get(row.name):
            data = declaration.read(data, row.unset)
        chain = row.correlation_id or row.id, row.causation_id
        return Event(row.id, row.name, data, row.priority, row.created_at, metadata, *chain)

    def sent(
        self, *, to: str | None = None, template: str | None = None, channel: str | None = None
    ) -> list[Notification]:
        """The notifications that channels have accepted, oldest first."""
        return [
            each
            for each in self._sandbox.sent
            if to in (None, each.to) and template in (None, each.template) and channel in (None, each.channel)
        ]

    def render(self, notification: Notification) -> Rendered:
        """Its `subject`, `text` and `html`."""
        rendered = self._sandbox.recorders[notification.channel].render(notification)
        if rendered is None:
            raise BusError(f"The channel {notification.channel} has no templates.")
        return rendered

    def runs(self, workflow: Named) -> list[RunState]:
        """Each one's `id`, `status` and `steps`, oldest first. Those that are branches too."""
        handler = self._sandbox.handler(Kind.WORKFLOW, workflow)
        with self._sandbox.database.transaction(writes=False) as connection:
            return for_tests.runs_of(connection, handler.id)

    def schedules(self) -> dict[str, ScheduleRecord]:
        """The committed schedules by name, each with its `timetable`, `event`, `data` and `next_tick`."""
        with self._sandbox.database.transaction(writes=False) as connection:
            return {row.name: schedule_record(row) for row in all_schedules(connection)}

    # Arranging

    def replace(self, service: Callable[..., object], stand_in: T) -> T:
        """Have `ctx.resolve(service)` return `stand_in`."""
        self.bus.provide(service, lambda: stand_in)
        return stand_in

    def send_through(self, channel: str, provider: Callable[[Notification], object] | None = None) -> None:
        """Have a channel's notifications go to `provider`, or without one to the real channel."""
        handler = self._sandbox.handler(Kind.CHANNEL, channel)
        recorder = self._sandbox.recorders[handler.name]
        recorder.provider = recorder.real if provider is None else provider
        handler.is_async = recorder.is_async

    def crash_after(self, step: Named, *, committed: bool = True) -> None:
        """The next time this step returns, the worker dies: after its commit, or just before. Drain to resume."""
        self._sandbox.worker.crashes.planned.append((step if isinstance(step, str) else name_of(step), committed))

    # Running. Each runs all that is due, then raises the first handler's error, or returns the failures.

    def drain(self, *, raise_errors: bool = True) -> list[Failure]:
        __tracebackhide__ = True
        return self._reporting(self._sandbox.worker.drain, raise_errors)

    def advance(self, by: Duration, *, ticks: bool = True, raise_errors: bool = True) -> list[Failure]:
        """Let time pass, running each delay, retry, sleep and tick at its moment."""
        __tracebackhide__ = True
        length = seconds(by, "The time to advance")
        return self._reporting(lambda: Timeline(self._sandbox.worker, length, ticking=ticks).run(), raise_errors)

    def redeliver(
        self, event: Event[Any] | str | None = None, *, to: Named | None = None, raise_errors: bool = True
    ) -> list[Failure]:
        """Deliver a second time an event, given as such or by its id, or else every event so far."""
        __tracebackhide__ = True
        failures = self.drain(raise_errors=raise_errors)
        handlers = self.bus.runtime.handlers if to is None else [self._sandbox.handler(Kind.SUBSCRIBER, to)]
        wanted = event.id if isinstance(event, Event) else event
        with self._sandbox.database.transaction() as connection:
            delayed = for_tests.delayed_events(connection)
            rows = [row for row in for_tests.all_events(connection) if wanted in (None, row.id)]
            rows = [row for row in rows if row.seq not in delayed and row.cancelled_at is None]
            if not for_tests.deliver_again(connection, rows, {handler.id for handler in handlers}):
                what = "an event" if wanted is None else f"an event with the id {wanted!r}"
                raise BusError(f"There is nothing to deliver again: no such subscriber has finished with {what}.")
        return failures + self.drain(raise_errors=raise_errors)

    def run_job(self, job: Named, *, scheduled_for: datetime | None = None, raise_errors: bool = True) -> Any:
        """Run a tick now, and return the job's summary as it was stored."""
        __tracebackhide__ = True
        handler: Any = self._sandbox.handler(Kind.JOB, job)
        if scheduled_for is not None and scheduled_for.utcoffset() is None:
            raise BusError("scheduled_for needs a time zone.")
        moment = (scheduled_for or self.now).astimezone(UTC)
        with self._sandbox.database.transaction() as connection:
            tick_id, _ = ticks.add(connection, handler.id, moment, handler.priority, overlap=handler.overlap)
        self.drain(raise_errors=raise_errors)
        with self._sandbox.database.transaction(writes=False) as connection:
            return json.loads(for_tests.summary_of(connection, tick_id) or "null")

    def _reporting(self, work: Callable[[], object], raise_errors: bool) -> list[Failure]:
        __tracebackhide__ = True
        self._sandbox.take_in_handlers()
        failures = self._sandbox.worker.failures
        failures.clear()
        try:
            work()
        except exc.OperationalError as error:
            if "locked" not in brief(error):
                raise
            raise BusError("A session has written and not committed, which locks SQLite. Commit it first.") from error
        if failures and raise_errors:
            first, *others = failures
            first.error.add_note(f"Raised by the {first.kind} {first.name}, on attempt {first.attempt}.")
            for other in others[:5]:
                first.error.add_note(f"The {other.kind} {other.name} then raised {type(other.error).__name__}.")
            raise first.error
        return list(failures)

    # For async tests: async handlers then run on the test's own event loop.

    adrain = _awaitable(drain)
    aadvance = _awaitable(advance)
    aredeliver = _awaitable(redeliver)
    arun_job = _awaitable(run_job)
    aschedules = _awaitable(schedules)
    aruns = _awaitable(runs)

    async def aemitted(self, which: Any = "*", /) -> list[Event[Any]]:
        return await asyncio.to_thread(self.emitted, which)
