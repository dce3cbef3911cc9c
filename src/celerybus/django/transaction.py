"""A handler's transaction, with Django's ORM working in it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from django.db import DatabaseError, IntegrityError, OperationalError
from sqlalchemy import Connection, Engine, exc

from celerybus.django import internals
from celerybus.django.blocks import Blocks
from celerybus.django.databases import as_django_errors
from celerybus.django.internals import Wrapper
from celerybus.django.kept import KeptConnections, TakenConnections
from celerybus.django.pager import QuerySetPager
from celerybus.django.wrapper import InHandler
from celerybus.engine.background import log
from celerybus.model.errors import BusError
from celerybus.model.outcomes import TimeLimitExceeded
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.callers import Callers
from celerybus.store.outages import brief
from celerybus.store.sqlalchemy_internals import raise_as_sqlalchemy
from celerybus.transactions.base import ConnectionShare, Pager, WakeUps, Write
from celerybus.transactions.connected import OnConnection

T = TypeVar("T")

_WAKE_EVERY = 0.1  # seconds: a time limit's exception reaches a thread only while it runs Python


class Parts(NamedTuple):
    """What the transactions of a process share."""

    alias: str
    settings: dict[str, Any]
    wrapper_class: type[InHandler]
    engine: Engine
    kept: KeptConnections
    callers: Callers
    wake_ups: WakeUps


class _NoSession:
    def __getattr__(self, name: str) -> NoReturn:
        raise BusError("In a Django project there is no ctx.session. Use the ORM, or django.db.connection for SQL.")


class OnDjango(OnConnection):
    _is_over = False
    _has_share = False

    def __init__(self, parts: Parts, share: ConnectionShare | None) -> None:
        """One `share` covers its connections to all databases, so it is taken here and not as it connects."""
        super().__init__(parts.engine, parts.callers, parts.wake_ups, None)
        self._parts, self._calls_share = parts, share
        self.blocks = Blocks()
        self._wrappers: dict[int, InHandler] = {}  # by thread, since atomic() keeps its stack on the wrapper
        self._other_databases = TakenConnections(parts.kept)
        self.lock = threading.RLock()
        self._released = threading.Condition(self.lock)

    @property
    def user_session(self) -> Any:
        return _NoSession()

    @property
    def touched(self) -> bool:
        return super().touched or bool(self.blocks.callbacks or self.blocks.writes)

    def pager(self, query: object, key: object) -> Pager:
        return QuerySetPager(query, key)

    def _take_share(self) -> None:
        if self._calls_share is not None and not self._has_share:
            with self.lock:
                if not self._has_share:
                    self._calls_share.take()
                    self._has_share = True

    # For the ORM

    def wrapper_for(self, alias: str) -> Wrapper | None:
        if alias == self._parts.alias:
            return self._wrapper()
        self._take_share()
        return self._other_databases.wrapper_for(alias)

    def _wrapper(self) -> InHandler:
        if (wrapper := self._wrappers.get(thread := threading.get_ident())) is None:
            parts = self._parts
            wrapper = self._wrappers[thread] = parts.wrapper_class(parts.settings, parts.alias, self)
        return wrapper

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Waits for the end of another thread's block, whose rollback would take this thread's work along."""
        self._take_share()
        with self.lock:
            while self.blocks.is_in_anothers and not self._is_over:
                self._released.wait(_WAKE_EVERY)
            try:
                yield
            finally:
                self._released.notify_all()

    def open(self) -> HandlerConnection:
        self._take_share()
        with self.lock:
            if self._is_over:
                raise BusError("This connection belongs to a handler or step that has ended.")
            connection = self.connect()
            if connection.lost:
                raise OperationalError(f"The handler's transaction was lost: {connection.lost}")
            if not connection.in_transaction():
                connection.begin()
            return connection

    def execute(self, sql: object, run: Callable[[], Any]) -> Any:
        with self.exclusively():
            connection = self.open()
            try:
                return connection.on_execute(sql, run)
            except DatabaseError as error:
                self.blocks.failure = self.blocks.failure or error
                raise
            except Exception:
                raise
            except BaseException as error:  # such as a time limit: the driver may be left in the midst of its answer
                connection.invalidate(error)
                raise

    def note_error(self, error: BaseException) -> None:
        """So that a lost connection, or an outage, is known for what it is."""
        if (connection := self.connection) is not None and not (self._is_over or connection.invalidated):
            with suppress(exc.SQLAlchemyError):
                raise_as_sqlalchemy(connection, error)

    # For the engine

    def run(self, work: Callable[[Connection], T]) -> T:
        self._take_share()
        with self.lock:
            if self._is_marking:
                return work(self.connect())
            internals.require_unbroken(wrapper := self._wrapper())
            with as_django_errors(wrapper), (connection := self.open()).as_the_bus():
                return work(connection)

    def write(self, write: Write[T]) -> T:
        self._take_share()
        with self.lock:
            if self._is_marking or not self.blocks.is_in_anothers:
                return super().write(write)
            # It cannot wait for that block: it has the attempt's lock, which an emit inside the block would need.
            answer = write.answer_without_database()
            self.write_at_commit(write)
            return answer

    def write_at_commit(self, write: Write[object]) -> None:
        self.blocks.writes.add(write)

    @property
    def waiting_for_commit(self) -> list[Write[object]]:
        return self.blocks.writes.items()

    def flush(self) -> None:
        """Django keeps no change in memory. But as the function returns, this is the place to object."""
        wrappers = list(self._wrappers.values())
        broken = [each for each in wrappers if internals.must_roll_back(each)]
        if (broken or self.blocks.failure) and not any(each.wants_rollback for each in wrappers):
            raise BusError(
                "The handler caught an error and went on, but that has left its transaction fit only to roll back. "
                "Put what may fail in a `with transaction.atomic():` of its own, inside the `try`."
            ) from self.blocks.failure or internals.cause_of_rollback(broken[0])

    def commit(self, mark: Callable[[Connection], T]) -> T:
        def write_and_mark(connection: Connection) -> T:
            while self.blocks.writes:
                self.write(self.blocks.writes.take_first())
            return mark(connection)

        self._take_share()
        with self.lock:
            self._end_handlers_part()
            connection = self.connect()
            connection.require_unlost()
            if not connection.in_transaction():
                connection.begin()
            try:
                result = self._commit_with(write_and_mark)
            except exc.IntegrityError as error:  # Django's foreign keys are checked only now
                raise IntegrityError(brief(error)) from error.orig
            self.blocks.after_commit()
        self._run_callbacks()
        return result

    def _end_handlers_part(self) -> None:
        self.flush()
        wrappers = list(self._wrappers.values())
        if any(map(internals.has_inner_block, wrappers)):
            raise BusError(
                "A transaction.atomic() block is still open, and only a part of it would commit. "
                "A ctx.pages loop cannot be inside one, and a handler must wait for the threads that it starts."
            )
        if any(each.wants_rollback for each in wrappers):
            self.roll_back()

    def _run_callbacks(self) -> None:
        """The work is committed, so an error in one can only be logged."""
        if callbacks := self.blocks.callbacks:
            with self._parts.kept.in_use():
                while callbacks:
                    try:
                        (callback := callbacks.take_first())()
                    except (Exception, TimeLimitExceeded):
                        log.exception("The on_commit callback %r has failed, after its handler's commit.", callback)

    def roll_back(self) -> None:
        with self.lock:
            self.blocks = Blocks()
            for wrapper in list(self._wrappers.values()):
                wrapper.set_rollback(False)
            if self.connection is not None:
                self.connection.remember_settings()
                self.connection.discard()

    def cancel_statement(self) -> None:
        super().cancel_statement()
        self._other_databases.cancel_statements()

    def cut(self) -> None:
        super().cut()
        self._other_databases.cancel_statements()

    def close(self) -> None:
        self._is_over = True
        if not self.lock.acquire(blocking=False):  # a thread that the handler has left behind is in a statement
            self.cancel_statement()
            self.lock.acquire()
        try:
            for wrapper in list(self._wrappers.values()):
                wrapper.connection = None
            self._other_databases.give_back()
            if self.connection is not None:
                self.connection.release()
        finally:
            self.lock.release()
            if self._has_share and self._calls_share is not None:
                self._calls_share.release()
