"""A handler's transaction, with Django's ORM working in it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from django.db import Error, IntegrityError, OperationalError, connections
from sqlalchemy import Connection, Engine, exc

from celerybus.django.databases import Wrapper, as_django_errors
from celerybus.django.pager import QuerySetPager
from celerybus.django.spares import Loan, Spares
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


class Parts(NamedTuple):
    """What the transactions of a process share."""

    alias: str
    wrapper_class: type[InHandler]
    engine: Engine
    spares: Spares
    callers: Callers
    wake_ups: WakeUps


class _NoSession:
    def __getattr__(self, name: str) -> NoReturn:
        raise BusError("In a Django project there is no ctx.session. Use the ORM, or django.db.connection for SQL.")


class OnDjango(OnConnection):
    _wrapper: InHandler | None = None
    _is_over = False
    _is_marking = False

    def __init__(self, parts: Parts, share: ConnectionShare | None = None) -> None:
        super().__init__(parts.engine, parts.callers, parts.wake_ups, share)
        self._parts = parts
        self._others = Loan(parts.spares)
        self._lock = threading.RLock()  # the handler's threads take turns

    @property
    def user_session(self) -> Any:
        return _NoSession()

    @property
    def touched(self) -> bool:
        wrapper = self._wrapper
        return super().touched or (wrapper is not None and bool(wrapper.run_on_commit or wrapper.needs_rollback))

    def pager(self, query: object, key: object) -> Pager:
        return QuerySetPager(query, key)

    # For the ORM

    def wrapper_for(self, alias: str) -> Wrapper:
        if alias != self._parts.alias:
            return self._others.wrapper_for(alias)
        if (wrapper := self._wrapper) is None:
            made = self._parts.wrapper_class(connections.settings[alias], alias, self)
            wrapper = vars(self).setdefault("_wrapper", made)  # atomic, and the event loop must not wait for a lock
        return wrapper

    def open(self) -> HandlerConnection:
        with self._lock:
            if self._is_over:
                raise BusError("This connection belongs to a handler or step that has ended.")
            connection = self.connect()
            if connection.lost:
                raise OperationalError(f"The handler's transaction was lost: {connection.lost}")
            if not connection.in_transaction():
                connection.begin()
            return connection

    def execute(self, sql: object, run: Callable[[], Any]) -> Any:
        with self._lock:
            connection = self.open()
            try:
                return connection.on_execute(sql, run)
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

    def note_rollback_to(self, savepoint: str) -> None: ...

    # For the engine

    def run(self, work: Callable[[Connection], T]) -> T:
        with self._lock:
            if self._is_marking:
                return work(self.connect())
            wrapper = self.wrapper_for(self._parts.alias)
            wrapper.validate_no_broken_transaction()
            with as_django_errors(wrapper), (connection := self.open()).as_the_bus():
                return work(connection)

    def flush(self) -> None:
        """Django keeps no change in memory. But as the function returns, this is the place to object."""
        wrapper = self._wrapper
        if wrapper is not None and wrapper.needs_rollback and not wrapper.wants_rollback:
            raise BusError(
                "The handler caught a database error and went on, but its transaction could only be rolled back. "
                "Put the statement that may fail in a `with transaction.atomic():` of its own, inside the `try`."
            ) from wrapper.rollback_exc

    def write_at_commit(self, write: Write[object]) -> None:
        self.write(write)

    def _write_deferred(self) -> None: ...

    def commit(self, mark: Callable[[Connection], T]) -> T:
        with self._lock:
            self._end_handlers_part()
            connection = self.connect()
            connection.require_unlost()
            if not connection.in_transaction():
                connection.begin()
            connection.make_writable(lambda: None)
            self._is_marking = True
            try:
                with connection.as_the_bus(before_commit=True):
                    self._write_deferred()
                    result = mark(connection)
                connection.defers_commits = False
                connection.commit()
            except exc.IntegrityError as error:  # Django's foreign keys are checked only now
                raise IntegrityError(brief(error)) from error.orig
            finally:
                self._is_marking, connection.defers_commits = False, True
        self._run_callbacks()
        return result

    def _end_handlers_part(self) -> None:
        self.flush()
        if (wrapper := self._wrapper) is not None:
            if wrapper.savepoint_ids:
                raise BusError(
                    "A transaction.atomic() block is still open, and only a part of it would commit. "
                    "A ctx.pages loop cannot be inside one, and a handler must wait for the threads that it starts."
                )
            if wrapper.needs_rollback:
                self.roll_back()

    def _run_callbacks(self) -> None:
        """The work is committed, so an error in one can only be logged."""
        if (wrapper := self._wrapper) is None or not wrapper.run_on_commit:
            return
        callbacks, wrapper.run_on_commit = wrapper.run_on_commit, []
        with self._parts.spares.in_use():
            for _, callback, *_ in callbacks:
                try:
                    callback()
                except (Exception, TimeLimitExceeded):
                    log.exception("The on_commit callback %r has failed. Its handler's work is committed.", callback)

    def roll_back(self) -> None:
        with self._lock:
            if (wrapper := self._wrapper) is not None:
                wrapper.run_on_commit, wrapper.needs_rollback, wrapper.wants_rollback = [], False, False
            if self.connection is not None:
                self.connection.remember_settings()
                self.connection.discard()

    def close(self) -> None:
        self._is_over = True
        if not self._lock.acquire(blocking=False):  # a thread that the handler has left behind is in a statement
            self.cancel_statement()
            self._lock.acquire()
        try:
            if self._wrapper is not None:
                self._wrapper.connection = None
            if self.connection is not None:
                self.connection.release()
        finally:
            self._lock.release()
            if self._share and self.connection is not None:
                self._share.release()
            with suppress(Error):
                self._others.end()
