"""The object that an application holds."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import cached_property
from inspect import isfunction, signature
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, TypeVar, Unpack, overload

from pydantic import BaseModel
from sqlalchemy import Connection

from celerybus.celery.attach import Attachment
from celerybus.context import Context
from celerybus.engine.functions import checked_hook
from celerybus.engine.handler import Handler
from celerybus.engine.reporting import Failure
from celerybus.erasure.report import Erasure
from celerybus.erasure.request import Erase, EraseOptions
from celerybus.events.batch import BatchContext, BatchSubscriber
from celerybus.events.emit import Data, EmitManyOptions, EmitOptions, Emits, Emitted, pairs
from celerybus.events.options import SubscriberOptions, Wanted
from celerybus.events.subscriber import Subscriber
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.events import Event
from celerybus.model.flow import Limit
from celerybus.model.names import Key, checked_key, checked_name
from celerybus.model.options import LimitedOptions, shared_limit
from celerybus.model.priorities import Priority
from celerybus.notifications import notify as notices
from celerybus.notifications.notification import Notification
from celerybus.notifications.notify import Notice, NotificationFilters, NotifyOptions
from celerybus.notifications.send import Sender
from celerybus.runtime import Runtime
from celerybus.schedules.context import JobContext
from celerybus.schedules.job import Job, JobOptions
from celerybus.schedules.schedule import Schedule, ScheduleOptions, Unschedule
from celerybus.workflows.cancel import Cancel
from celerybus.workflows.run import Run
from celerybus.workflows.run_types import AsyncRuns, Runs
from celerybus.workflows.start import Start, Startable, workflow_of
from celerybus.workflows.start_types import Starts
from celerybus.workflows.workflow import Workflow, WorkflowOptions
from celerybus.writer import AnyAsyncSession, SyncSession, Writer

if TYPE_CHECKING:
    from celerybus.workflows.caller import Caller

DEFAULT_TIMEOUT = 30.0  # seconds that a caller waits for a run

T = TypeVar("T")
R = TypeVar("R")
Model = TypeVar("Model", bound=BaseModel)
Function = TypeVar("Function", bound=Callable[..., Any])
AnySubscriber = TypeVar("AnySubscriber", bound=Callable[[Event[Any], Context], object])
AnyBatchSubscriber = TypeVar("AnyBatchSubscriber", bound=Callable[[Sequence[Event[Any]], BatchContext], object])
AnyChannel = TypeVar("AnyChannel", bound=Callable[[Notification], object])
AnyJob = TypeVar("AnyJob", bound=Callable[[JobContext], object])
AnyWorkflow = TypeVar("AnyWorkflow", bound=Callable[Concatenate[Run, ...], object])
Hook = TypeVar("Hook", bound=Callable[[Failure], object])
MigrationHook = TypeVar("MigrationHook", bound=Callable[[Connection], object])


class SubscriberOf(Protocol[Model]):
    def __call__(self, function: Callable[[Event[Model], Context], R], /) -> Callable[[Event[Model], Context], R]: ...


class BatchSubscriberOf(Protocol[Model]):
    def __call__(
        self, function: Callable[[Sequence[Event[Model]], BatchContext], R], /
    ) -> Callable[[Sequence[Event[Model]], BatchContext], R]: ...


class Bus:
    def __init__(self, app: Any, *, session_factory: object = None) -> None:
        """Does no I/O. `session_factory` is the application's own sessionmaker, for `ctx.session`."""
        self.app = app
        self.runtime = runtime = Runtime(app, session_factory)
        self._writer = Writer(runtime.declared, runtime.transaction_for, runtime.in_thread)
        self._declared = runtime.declared
        self._attachment = Attachment(runtime)
        app.celerybus = self

    # Declaring

    def event(self, name: str, *, priority: int = Priority.DEFAULT) -> Callable[[type[Model]], type[Model]]:
        """Declare a pydantic model as the payload of an event."""
        checked_name(name, "event")

        def declare(model: type[Model]) -> type[Model]:
            self._declared.catalog.declare(name, model, priority)
            return model

        return declare

    @overload
    def subscriber(self, events: type[Model], /, **options: Unpack[SubscriberOptions]) -> SubscriberOf[Model]: ...
    @overload
    def subscriber(
        self, events: str | Sequence[Wanted], /, **options: Unpack[SubscriberOptions]
    ) -> Callable[[AnySubscriber], AnySubscriber]: ...
    def subscriber(self, events: Any, /, **options: Any) -> Any:
        """Have `function(event, ctx)` called for an event, a name, a pattern such as "order.*", or a list."""
        return self._adding(events, lambda function: Subscriber(function, self._declared, events, options))

    @overload
    def batch_subscriber(
        self, events: type[Model], /, *, size: int = 500, wait: Duration = 0, **options: Unpack[SubscriberOptions]
    ) -> BatchSubscriberOf[Model]: ...
    @overload
    def batch_subscriber(
        self,
        events: str | Sequence[Wanted],
        /,
        *,
        size: int = 500,
        wait: Duration = 0,
        **options: Unpack[SubscriberOptions],
    ) -> Callable[[AnyBatchSubscriber], AnyBatchSubscriber]: ...
    def batch_subscriber(self, events: Any, /, *, size: int = 500, wait: Duration = 0, **options: Any) -> Any:
        """Have `function(events, ctx)` called with up to `size` events, gathered for up to `wait`."""
        declared = self._declared
        return self._adding(events, lambda function: BatchSubscriber(function, declared, events, size, wait, options))

    def channel(self, name: str, /, **options: Unpack[LimitedOptions]) -> Callable[[AnyChannel], AnyChannel]:
        """Have `function(notification)` send a channel's notifications. It returns the provider's id."""
        return self._adding(name, lambda function: Sender(name, function, self._declared, options))

    def add_channel(
        self, name: str, channel: Callable[[Notification], object], /, **options: Unpack[LimitedOptions]
    ) -> None:
        self.channel(name, **options)(channel)

    def job(self, cron: str | None = None, **options: Unpack[JobOptions]) -> Callable[[AnyJob], AnyJob]:
        """Have `function(ctx)` called at each tick of a cron line, or of the interval `every=`."""
        return self._adding(cron, lambda function: Job(function, self._declared, cron, options))

    @overload
    def workflow(self, function: AnyWorkflow, /) -> AnyWorkflow: ...
    @overload
    def workflow(self, /, **options: Unpack[WorkflowOptions]) -> Callable[[AnyWorkflow], AnyWorkflow]: ...
    def workflow(self, function: Any = None, /, **options: Any) -> Any:
        """Make `function(run, ...)` a workflow, for `start`."""
        add = self._adding(None, lambda function: Workflow(function, self._declared, options))
        return add if function is None else add(function)

    def limit(self, name: str, /, *, concurrency: int | None = None, rate_limit: str | None = None) -> Limit:
        """One concurrency and one rate for all the handlers that are given it as `limit=`."""
        return self._declared.handlers.add_limit(shared_limit(name, concurrency, rate_limit))

    def _adding(self, first_argument: object, make: Callable[[Any], Handler]) -> Callable[[Function], Function]:
        if isfunction(first_argument):
            raise BusError(f"The decorator on {first_argument.__name__} needs its arguments in parentheses.")

        def add(function: Function) -> Function:
            self._declared.handlers.add(make(function))
            return function

        return add

    def provide(self, service: Callable[..., T], factory: Callable[[], T]) -> None:
        """Say how to build what `ctx.resolve(service)` returns. It is built once in each process."""
        self._declared.services.provide(service, factory)

    def on_failure(self, hook: Hook) -> Hook:
        """Have `hook(failure)` called in the worker after each failed attempt."""
        self.runtime.failure_hooks.append(checked_hook(hook, "failure hook", "failure"))
        return hook

    def on_migrate(self, hook: MigrationHook) -> MigrationHook:
        """Have `hook(connection)` called once the tables are current, under the same lock and in that transaction.

        That is at `migrate`, and as a worker or beat starts.
        """
        self.runtime.migration_hooks.append(checked_hook(hook, "migration hook", "connection"))
        return hook

    def migrate(self) -> None:
        """Import `bus_packages`, create or upgrade the tables, and record the subscriptions."""
        self.runtime.discover()
        self.runtime.record_or_explain()

    # Doing. With `session=` it commits with that session; in a handler, with the handler; otherwise at once.

    def emit(
        self,
        event: BaseModel | str,
        data: Data | None = None,
        *,
        session: SyncSession = None,
        **options: Unpack[EmitOptions],
    ) -> str:
        """Returns the event's id."""
        return self._writer.write(self._emits([(event, data)], options), session)[0]

    async def aemit(
        self,
        event: BaseModel | str,
        data: Data | None = None,
        *,
        session: AnyAsyncSession = None,
        **options: Unpack[EmitOptions],
    ) -> str:
        return (await self._writer.awrite(self._emits([(event, data)], options), session))[0]

    def emit_many(
        self, events: Iterable[Emitted], *, session: SyncSession = None, **options: Unpack[EmitManyOptions]
    ) -> list[str]:
        """All or none, of declared events or (name, data) pairs."""
        return self._writer.write(self._emits(pairs(events, options), options), session)

    async def aemit_many(
        self,
        events: Iterable[Emitted],
        *,
        session: AnyAsyncSession = None,
        **options: Unpack[EmitManyOptions],
    ) -> list[str]:
        return await self._writer.awrite(self._emits(pairs(events, options), options), session)

    def schedule(
        self,
        name: Key,
        event: BaseModel | str,
        data: Data | None = None,
        *,
        session: SyncSession = None,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        """Have the event emitted at each tick of `cron=` or `every=`. It replaces any schedule of that name."""
        self._writer.write(Schedule(self._declared.catalog, name, event, data, options), session)

    async def aschedule(
        self,
        name: Key,
        event: BaseModel | str,
        data: Data | None = None,
        *,
        session: AnyAsyncSession = None,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        await self._writer.awrite(Schedule(self._declared.catalog, name, event, data, options), session)

    def unschedule(self, name: Key, *, session: SyncSession = None) -> bool:
        """Returns whether there was such a schedule."""
        return self._writer.write(Unschedule(name), session)

    async def aunschedule(self, name: Key, *, session: AnyAsyncSession = None) -> bool:
        return await self._writer.awrite(Unschedule(name), session)

    def notify(self, *, session: SyncSession = None, **options: Unpack[NotifyOptions]) -> None:
        self._writer.write(self._notice(options), session)

    async def anotify(self, *, session: AnyAsyncSession = None, **options: Unpack[NotifyOptions]) -> None:
        await self._writer.awrite(self._notice(options), session)

    if TYPE_CHECKING:
        start: Starts[SyncSession, str]
        astart: Starts[AnyAsyncSession, Coroutine[Any, Any, str]]
        run: Runs
        arun: AsyncRuns
    else:

        def start(self, workflow, /, *args, session=None, **named):
            """Returns the new run's id, or that of the run which already has its key."""
            return self._writer.write(self._start(workflow, args, named), session)

        async def astart(self, workflow, /, *args, session=None, **named):
            return await self._writer.awrite(self._start(workflow, args, named), session)

        def run(self, workflow, /, *args, **named):
            """Run a workflow in this process, and return its result. Raises `RunFailed` or `RunPending`.

            `timeout=` is how long to wait for it.
            """
            return self._caller.run(*self._to_run(workflow, args, named))

        async def arun(self, workflow, /, *args, **named):
            return await self._caller.arun(*self._to_run(workflow, args, named))

    def result(
        self, workflow: Callable[Concatenate[Run, ...], R], run_id: str, /, *, timeout: Duration = DEFAULT_TIMEOUT
    ) -> R:
        """Wait for a run that was started, and return its result. Raises `RunFailed` or `RunPending`."""
        result: R = self._caller.result(*self._to_await(workflow, run_id, timeout))
        return result

    async def aresult(
        self, workflow: Callable[Concatenate[Run, ...], R], run_id: str, /, *, timeout: Duration = DEFAULT_TIMEOUT
    ) -> R:
        result: R = await self._caller.aresult(*self._to_await(workflow, run_id, timeout))
        return result

    def cancel(self, run_or_event_id: str, /, *, session: SyncSession = None) -> bool:
        """Have a run undo itself, or a delayed event never be delivered. Returns whether it was in time."""
        return self._writer.write(Cancel(run_or_event_id), session)

    async def acancel(self, run_or_event_id: str, /, *, session: AnyAsyncSession = None) -> bool:
        return await self._writer.awrite(Cancel(run_or_event_id), session)

    def erase(self, *ids_and_addresses: Key, session: SyncSession = None, **options: Unpack[EraseOptions]) -> Erasure:
        """Remove one person's data from all finished work. What unfinished work needs is listed in the answer."""
        erase = Erase(ids_and_addresses, options, self._writer.context)
        if session is None and self._writer.context is None and not self.runtime.is_in_callers_transaction():
            return erase.in_batches(self.runtime.callers)
        return self._writer.write(erase, session)

    async def aerase(
        self, *ids_and_addresses: Key, session: AnyAsyncSession = None, **options: Unpack[EraseOptions]
    ) -> Erasure:
        if session is None and self._writer.context is None:
            return await self.runtime.in_thread(lambda: self.erase(*ids_and_addresses, **options))
        return await self._writer.awrite(Erase(ids_and_addresses, options, self._writer.context), session)

    def notifications(
        self, *, session: SyncSession = None, **filters: Unpack[NotificationFilters]
    ) -> list[Notification]:
        """The log's entries, newest first."""
        return self._writer.read(lambda connection: notices.search(connection, filters), session)

    async def anotifications(
        self, *, session: AnyAsyncSession = None, **filters: Unpack[NotificationFilters]
    ) -> list[Notification]:
        return await self._writer.aread(lambda connection: notices.search(connection, filters), session)

    def _emits(self, events: list[tuple[object, object]], options: Mapping[str, Any]) -> Emits:
        return Emits(self._declared.catalog, events, options, self._writer.origin)

    def _start(self, workflow: object, args: Sequence[object], named: Mapping[str, object]) -> Start:
        return Start(self._declared.handlers, workflow, args, named, self._writer.origin)

    @cached_property
    def _caller(self) -> "Caller":
        from celerybus.workflows.caller import Caller

        return Caller(self.runtime)

    def _to_run(self, workflow: Any, args: Sequence[object], named: dict[str, object]) -> tuple[Start, float]:
        if self._writer.context is not None:
            raise BusError(
                "bus.run cannot be called in a handler or a step, whose transaction the run might wait for. "
                "Use ctx.start, or in a workflow run.spawn."
            )
        if "session" in named:
            raise BusError(
                "bus.run takes no session=, since each step commits by itself. Commit first, or use bus.start."
            )
        if self.runtime.is_in_callers_transaction():
            raise BusError(
                "bus.run cannot be called inside atomic(), since each step commits by itself. Call it after the "
                "block, in a view with @transaction.non_atomic_requests, or use bus.start."
            )
        if (
            "timeout" in named
            and callable(workflow)
            and "timeout" in [*signature(workflow).parameters][1 + len(args) :]
        ):
            raise BusError("timeout= is how long bus.run waits. Give the workflow's own `timeout` by position.")
        timeout = seconds(named.pop("timeout", DEFAULT_TIMEOUT), "timeout")
        return self._start(workflow, args, named), timeout

    def _to_await(self, workflow: object, run_id: object, timeout: object) -> tuple[Startable, str, float]:
        patience = seconds(timeout, "timeout")
        if patience and self._writer.context is not None:
            raise BusError(
                "bus.result cannot wait in a handler or a step, whose process or locks the run might need. "
                "Pass timeout=0, or in a workflow use run.spawn."
            )
        return workflow_of(self._declared.handlers, workflow), checked_key(run_id, "The run's id"), patience

    def _notice(self, options: NotifyOptions) -> Notice:
        context = self._writer.context
        return Notice(self._declared.handlers, options, context._origin_of_notice(options) if context else None)
