"""The connection that a handler works on. Each backend has a subclass."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NoReturn, Protocol

from sqlalchemy import Engine, exc

from celerybus.model.errors import BusError
from celerybus.store.backends.errors import brief
from celerybus.store.backends.scanning import Effects, SavepointCommand, effects_of
from celerybus.store.backends.schema_maps import untranslated
from celerybus.store.sqlalchemy_internals import InterceptedConnection, await_, raise_as_sqlalchemy

_NO_LOCK = nullcontext()
_SAVEPOINT = "celerybus_kept"
_ABSENT = object()
_DRIVER_OPTIONS = ("autocommit", "isolation_level", "read_only", "readonly", "deferrable", "row_factory")
_WITH_ITS_DELIVERY = "A handler's writes commit with its delivery, so it cannot"


class Observer(Protocol):
    """Hears of commits, rollbacks and savepoints as the handler sees them, however it made them."""

    def after_commit(self) -> None: ...
    def after_rollback(self, *, only_on_driver: bool) -> None: ...
    def after_savepoint(self, command: SavepointCommand) -> None: ...


class HandlerConnection(InterceptedConnection):
    """Defers commits until the engine lets one through, together with marking the delivery done.

    To the handler's code, commit and rollback behave as usual: a commit sets a savepoint, and a later rollback
    returns to it.
    """

    driver: Any = None
    backend_pid: int | None = None
    defers_commits = True
    spans_commits = False  # the handler goes on after the engine's commit, as a job does after each page
    trouble: BaseException | None = None  # an error that may have come from an outage
    lost: str | None = None  # why the transaction has gone, with whatever was written
    observer: Observer | None = None

    _is_watching = False  # set up, and handed to the handler
    _is_beginning = False
    _is_executing = False
    _was_cut = False
    _is_over = False
    _has_savepoint = False  # the handler has called commit()
    _must_close = False  # it has state that only closing it clears
    _lock: asyncio.Lock | None = None
    _running: asyncio.Task[Any] | None = None  # the task that has the lock

    def __init__(self, engine: Engine) -> None:
        self._thread_lock = threading.RLock()
        super().__init__(engine)
        self.driver = self.connection.driver_connection

    # For each database to fill in.

    def is_alive(self) -> bool:
        return True

    def was_outage(self) -> bool:
        """Whether `trouble` was that of the whole database. It may ask the server, so it blocks."""
        raise NotImplementedError

    def _with_our_settings(self, *, before_commit: bool) -> AbstractContextManager[object]:
        return _NO_LOCK

    def make_writable(self, end_savepoints: Callable[[], None]) -> None:
        """Before the delivery is marked done, in case the handler chose to be read-only."""

    def remember_settings(self) -> None:
        """Note what the handler has SET, before a rollback by the engine undoes it."""

    def cancel_statement(self) -> None:
        """From any thread. A statement would otherwise go on, with its locks, after its client has left."""

    def cut(self) -> None:
        """From any thread: end the transaction, and free its locks."""

    def _has_begun(self) -> bool:
        return True

    def _before(self, effects: Effects) -> None: ...

    def _after(self, effects: Effects) -> None: ...

    def _explain(self, error: BaseException) -> None:
        """Before SQLAlchemy wraps an error from the driver."""

    def _note(self, error: Exception) -> None:
        """Set `trouble` and `lost`, if this error from the driver calls for it."""

    def _run(self, *statements: str) -> None:
        raise NotImplementedError

    def _end(self, *, commit: bool) -> None:
        """Really end the transaction."""
        if commit:
            super().on_commit()
        else:
            super().on_rollback()

    def _clean(self) -> None:
        """Take off the connection what the handler left on it."""

    # The same for both.

    def start(self) -> None:
        """Hand it to the handler, once it is known to be alive."""
        self._info = dict(self.info)
        self._options = self._driver_options()
        self._is_watching = True
        # Code that drops to `connection.connection`, as for a COPY, often commits there too.
        self.intercept_raw_endings(self._commit_on_driver, self._rollback_on_driver)

    def _commit_on_driver(self) -> None:
        if self.defers_commits:
            self.on_commit()
        else:
            self._dbapi().commit()

    def _rollback_on_driver(self) -> None:
        if self.observer is not None:
            self.observer.after_rollback(only_on_driver=True)
        if self._has_savepoint:
            self._roll_back()
        else:
            self._dbapi().rollback()

    def _dbapi(self) -> Any:
        return self.connection.dbapi_connection

    def _driver_options(self) -> list[object]:
        return [getattr(self.driver, name, _ABSENT) for name in _DRIVER_OPTIONS]

    @contextmanager
    def as_the_bus(self, *, before_commit: bool = False) -> Iterator[None]:
        """For the bus's own statements, which nothing that the handler has set may break."""
        with self._exclusively(), untranslated(self), self._with_our_settings(before_commit=before_commit):
            yield

    def wait_until_free(self) -> None:
        """A statement reads the connection's options before it waits for the lock, and must not read the bus's."""
        if self._running is not None:
            with self._exclusively():
                pass

    def require_unlost(self) -> None:
        if self.lost:
            raise ConnectionError(f"The handler's transaction was lost: {self.lost}")

    def on_execute(self, statement: object, execute: Callable[[], Any]) -> Any:
        if not self._is_watching:  # an application's listener is setting the connection up
            return execute()
        effects = effects_of(str(statement), on_sqlite=self.dialect.name == "sqlite")
        if effects.ending:
            raise BusError(f"{_WITH_ITS_DELIVERY} run {effects.ending} as SQL. Use the session's commit or rollback.")
        with self._exclusively():
            try:
                self._is_executing = True
                self.require_unlost()
                if self.get_transaction() is None and not self._is_beginning:
                    self.begin()
                self._must_close |= effects.lingers
                self._before(effects)
                result = execute()
            finally:
                self._is_executing = False
            if self.observer is not None:
                for command in effects.savepoints:
                    self.observer.after_savepoint(command)
            self._after(effects)
            return result

    def _exclusively(self) -> AbstractContextManager[object]:
        """A handler's tasks or threads may start several statements at once. They run one by one."""
        return self._as_the_only_task() if self.dialect.is_async else self._thread_lock

    @contextmanager
    def _as_the_only_task(self) -> Iterator[None]:
        if self._running is asyncio.current_task():
            yield
            return
        self._lock = self._lock or asyncio.Lock()
        await_(self._lock.acquire())
        self._running = asyncio.current_task()
        try:
            yield
        finally:
            self._running = None
            self._lock.release()

    def execution_options(self, **options: Any) -> Any:
        if self._is_watching and (level := options.get("isolation_level")):
            if level.upper() == "AUTOCOMMIT":
                raise BusError(f"{_WITH_ITS_DELIVERY} use AUTOCOMMIT on ctx.session. Open another connection for that.")
            if level == self.get_execution_options().get("isolation_level"):
                del options["isolation_level"]  # a session repeats it after each commit, but the transaction goes on
        return super().execution_options(**options)

    def begin_twophase(self, xid: object = None) -> NoReturn:
        raise BusError(f"{_WITH_ITS_DELIVERY} use two-phase commit.")

    def on_begin(self, begin: Callable[[], None]) -> None:
        self.require_unlost()
        if self.invalidated:  # a statement was cancelled, and the handler has rolled back and goes on
            self._is_watching = False
            self.driver = self.connection.driver_connection
            self.start()
        self._is_beginning = True  # listeners may run statements
        try:
            self._begin(begin)
        finally:
            self._is_beginning = False

    def _begin(self, begin: Callable[[], None]) -> None:
        begin()

    def commit(self) -> None:
        """Leaves SQLAlchemy's transaction open, or the session that began it could not commit later."""
        if self.defers_commits and self.in_transaction() and not self.in_nested_transaction():
            self.on_commit()
        else:
            super().commit()

    def on_commit(self) -> None:
        self.require_unlost()
        if not self.defers_commits:
            self._has_savepoint = False
            self._end(commit=True)
        elif self._has_begun():
            # The last savepoint is released first: open ones would pile up, each with a lock.
            with self._exclusively():
                self._run(*[f"RELEASE SAVEPOINT {_SAVEPOINT}"] * self._has_savepoint, f"SAVEPOINT {_SAVEPOINT}")
            self._has_savepoint = True
        if self.observer is not None:
            self.observer.after_commit()

    def on_rollback(self) -> None:
        if self.observer is not None:
            self.observer.after_rollback(only_on_driver=False)
        self._roll_back()

    def _roll_back(self) -> None:
        if self._has_savepoint and not self._is_over and not self.lost:
            self._run(f"ROLLBACK TO SAVEPOINT {_SAVEPOINT}")
        else:
            self._has_savepoint = False
            self._end(commit=False)

    def _on_driver(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except BaseException as error:
            raise_as_sqlalchemy(self, error)

    def on_error(self, error: BaseException, wrap_and_raise: Callable[[], NoReturn]) -> NoReturn:
        self._explain(error)
        try:
            wrap_and_raise()
        finally:
            if isinstance(error, self.dialect.loaded_dbapi.Error):
                self._note(error)

    def invalidate(self, exception: BaseException | None = None) -> None:
        if self._has_savepoint and not self.lost:  # on a new connection, the rest would commit without that part
            self.lost = (exception and brief(exception)) or "its connection was closed after a commit()"
        super().invalidate(exception)

    def close(self) -> None:
        """Only the engine gives it back: the pool would get it with the handler's transaction still open."""
        if self._is_over:
            super().close()
        elif self.in_transaction() and sys.exception() is None:
            raise BusError(f"{_WITH_ITS_DELIVERY} close ctx.session's connection, or use it in a `with` statement.")
        else:
            self.rollback()

    def discard(self) -> None:
        """Roll back everything since the last real commit, what the handler "committed" too."""
        had_savepoint, self._has_savepoint = self._has_savepoint, False
        was_begun = self.in_transaction()
        self.rollback()
        if had_savepoint and not was_begun and not self.invalidated:
            self._end(commit=False)

    def release(self, close_session: Callable[[], None] = lambda: None) -> None:
        if (task := self._running) and task is not asyncio.current_task():  # left behind, as by a failed gather()
            self.lost = self.lost or "its handler has ended"  # so that no statement that waits behind it starts
            task.cancel()
            await_(asyncio.to_thread(self.cancel_statement))
        with self._exclusively():
            self._is_over = True
            self.observer = None
            is_clean = False
            try:
                with suppress(exc.SQLAlchemyError):
                    close_session()
                with suppress(exc.SQLAlchemyError):
                    self.discard()
                    if self._is_watching and not self.invalidated:
                        self._clean()
                        self._on_driver(self._restore)
                        is_clean = not self._must_close
            finally:
                if not is_clean:
                    self.invalidate()
                else:
                    self.restore_raw_endings()
                self.close()

    def _restore(self) -> None:
        for name, before, now in zip(_DRIVER_OPTIONS, self._options, self._driver_options(), strict=True):
            if now != before:
                if self.dialect.is_async:
                    self._must_close |= name not in ("isolation_level", "read_only", "deferrable")  # the pool's job
                else:
                    setattr(self.driver, name, before)
        self.info.clear()
        self.info.update(self._info)
