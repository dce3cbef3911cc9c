"""What a handler is given."""

import asyncio
import logging
from collections.abc import Callable, Iterable, MutableMapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, Unpack

from pydantic import BaseModel
from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.events.emit import Data, EmitManyOptions, EmitOptions, Emits, Emitted, pairs
from celerybus.model import tracing
from celerybus.model.causes import Cause
from celerybus.model.errors import BusError
from celerybus.model.names import Key
from celerybus.notifications import notify as notices
from celerybus.notifications.notification import Notification
from celerybus.notifications.notify import Notice, NotificationFilters, NotifyOptions
from celerybus.origins import Origin
from celerybus.schedules.schedule import Schedule, ScheduleOptions, Unschedule
from celerybus.store.sqlalchemy_internals import greenlet_spawn
from celerybus.transactions.base import Amendment, HandlerTransaction, Write
from celerybus.workflows.cancel import Cancel
from celerybus.workflows.start import Start

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession

    from celerybus.transactions.either_session import EitherSession

T = TypeVar("T")
P = ParamSpec("P")

current: ContextVar["Context | None"] = ContextVar("celerybus context", default=None)


class _Log(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        fields = dict(self.extra or {})
        prefix = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        return f"[{prefix}] {msg}", {**kwargs, "extra": {**fields, **(kwargs.get("extra") or {})}}


class Context:
    """All that a handler does through this commits with the mark that it is done, or not at all.

    In an `async def` handler the `a` forms are awaited and write at once; the plain forms write at the commit.
    """

    _part: tuple[object, ...] = ()  # the step or page
    _known_origin: Origin | None = None
    _one_at_a_time: asyncio.Lock | None = None

    def __init__(self, attempt: Attempt, declared: Declarations) -> None:
        self._attempt, self._declared = attempt, declared
        self._ended = False

    @property
    def session(self) -> "EitherSession":
        """A `Session`, or in an `async def` handler an `AsyncSession`. `async_session` is the same, typed as that."""
        session: EitherSession = self._transaction().user_session
        return session

    @property
    def async_session(self) -> "AsyncSession":
        if not self._attempt.is_async:
            raise BusError("ctx.async_session is for `async def` handlers. Use ctx.session.")
        session: AsyncSession = self._transaction().user_session
        return session

    @property
    def attempt(self) -> int:
        """From 1."""
        return self._attempt.number

    @property
    def idempotency_key(self) -> str:
        """For providers: the same on every attempt and replay."""
        return f"{self._attempt.work.id}-{self._origin.cause.first_handled_by(self._attempt.handler.id)}"

    @property
    def log(self) -> "logging.LoggerAdapter[logging.Logger]":
        handler = self._attempt.handler
        fields = {
            handler.kind.value: handler.name,
            **handler.identify(self._attempt.work),
            "attempt": self.attempt,
        }
        return _Log(logging.getLogger(handler.function.__module__), fields)

    def resolve(self, service: Callable[..., T]) -> T:
        """What `bus.provide` gave a factory for, built once in each process."""
        instance: T = self._declared.services.resolve(service)
        return instance

    def emit(self, event: BaseModel | str, data: Data | None = None, **options: Unpack[EmitOptions]) -> str:
        with self._attempt.lock:
            return self._write(Emits(self._declared.catalog, [(event, data)], options, self._origin))[0]

    async def aemit(self, event: BaseModel | str, data: Data | None = None, **options: Unpack[EmitOptions]) -> str:
        return (await self._awrite(Emits(self._declared.catalog, [(event, data)], options, self._origin)))[0]

    def emit_many(self, events: Iterable[Emitted], **options: Unpack[EmitManyOptions]) -> list[str]:
        with self._attempt.lock:
            return self._write(Emits(self._declared.catalog, pairs(events, options), options, self._origin))

    async def aemit_many(self, events: Iterable[Emitted], **options: Unpack[EmitManyOptions]) -> list[str]:
        return await self._awrite(Emits(self._declared.catalog, pairs(events, options), options, self._origin))

    def schedule(
        self, name: Key, event: BaseModel | str, data: Data | None = None, **options: Unpack[ScheduleOptions]
    ) -> None:
        """Have the event emitted at each tick of `cron=` or `every=`. It replaces any schedule of that name."""
        with self._attempt.lock:
            self._write(Schedule(self._declared.catalog, name, event, data, options))

    async def aschedule(
        self, name: Key, event: BaseModel | str, data: Data | None = None, **options: Unpack[ScheduleOptions]
    ) -> None:
        await self._awrite(Schedule(self._declared.catalog, name, event, data, options))

    def unschedule(self, name: Key) -> bool:
        """Returns whether there was such a schedule."""
        with self._attempt.lock:
            return self._write(Unschedule(name))

    async def aunschedule(self, name: Key) -> bool:
        return await self._awrite(Unschedule(name))

    def notify(self, **options: Unpack[NotifyOptions]) -> None:
        with self._attempt.lock:
            self._write(Notice(self._declared.handlers, options, self._origin_of_notice(options)))

    async def anotify(self, **options: Unpack[NotifyOptions]) -> None:
        await self._awrite(Notice(self._declared.handlers, options, self._origin_of_notice(options)))

    def start(self, workflow: Callable[Concatenate[Any, P], object], /, *args: P.args, **named: P.kwargs) -> str:
        """Returns the new run's id, or that of the run which already has its key."""
        with self._attempt.lock:
            return self._write(Start(self._declared.handlers, workflow, args, named, self._origin))

    async def astart(self, workflow: Callable[Concatenate[Any, P], object], /, *args: P.args, **named: P.kwargs) -> str:
        return await self._awrite(Start(self._declared.handlers, workflow, args, named, self._origin))

    def cancel(self, run_or_event_id: str, /) -> bool:
        """Have a run undo itself, or a delayed event never be delivered. Returns whether it was in time."""
        with self._attempt.lock:
            return self._write(Cancel(run_or_event_id))

    async def acancel(self, run_or_event_id: str, /) -> bool:
        return await self._awrite(Cancel(run_or_event_id))

    def notifications(self, **filters: Unpack[NotificationFilters]) -> list[Notification]:
        """The log's entries, newest first."""
        if self._attempt.is_async:
            raise BusError("In an async handler, use `await ctx.anotifications(...)`.")
        with self._attempt.lock:
            return self._transaction().run(lambda connection: notices.search(connection, filters))

    async def anotifications(self, **filters: Unpack[NotificationFilters]) -> list[Notification]:
        return await self._aread(lambda connection: notices.search(connection, filters))

    # The rest is for the engine.

    def _call(self, function: Callable[..., Any], *args: object) -> Any:
        """Call the user's function, with this as the context that `bus.emit` and its kin find."""
        attempt, token = self._attempt, current.set(self)
        try:
            if not attempt.slice.is_traced:
                return attempt.call(function, args)
            with self._span(function):
                return attempt.call(function, args)
        finally:
            self._ended = True
            if attempt.used_lock is not None:
                with attempt.lock:  # one of the handler's threads may be in the midst of an emit
                    pass
            current.reset(token)

    def _span(self, function: Callable[..., Any]) -> Any:
        handler, together = self._attempt.handler, self._attempt.batch or [self._attempt]
        if self._part and handler.kind == "workflow":
            return tracing.stepping(getattr(getattr(function, "func", function), "__name__", handler.name))
        names = {getattr(each.work, "name", handler.name) for each in together}
        return tracing.processing(
            names.pop() if len(names) == 1 else None,
            handler.name,
            [each.work.id for each in together],
            [Cause.load(each.work.cause).trace for each in together],
            self.attempt,
        )

    @property
    def _origin(self) -> Origin:
        if self._known_origin is None:
            self._known_origin = self._origin_from(self._attempt)
        return self._known_origin

    def _origin_from(self, attempt: Attempt) -> Origin:
        handler = attempt.handler
        return Origin(handler.cause_of(attempt.work), attempt.priority, (handler.id, *self._part))

    def _origin_of_notice(self, options: NotifyOptions) -> Origin:
        return self._origin

    def _open(self) -> Attempt:
        if self._ended:
            raise BusError("This ctx belongs to a handler or step that has ended.")
        return self._attempt

    def _transaction(self) -> HandlerTransaction:
        transaction = self._open().open_transaction()
        transaction.spans_commits = self._attempt.handler.kind == "job"
        return transaction

    def _write(self, write: Write[T]) -> T:
        if not self._attempt.is_async:
            return self._transaction().write(write)
        answer = write.answer_without_database()
        self._transaction().write_at_commit(write)
        return answer

    async def _awrite(self, write: Write[T]) -> T:
        def at_once(transaction: HandlerTransaction) -> T:
            if (waiting := transaction.waiting_for_commit) and isinstance(write, Amendment):
                for each in waiting:
                    write.refuse_to_overtake(each)
            return transaction.write(write)

        return await self._in_turn(at_once)

    async def _aread(self, query: Callable[[Connection], T]) -> T:
        return await self._in_turn(lambda transaction: transaction.run(query))

    async def _in_turn(self, work: Callable[[HandlerTransaction], T]) -> T:
        """A handler may gather several calls, and they share one connection."""
        self._one_at_a_time = self._one_at_a_time or asyncio.Lock()
        async with self._one_at_a_time:
            return await greenlet_spawn(lambda: work(self._transaction()))
