"""All that we use of SQLAlchemy's private parts, under names of our own. Each is here for want of a public way."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from sqlalchemy import Connection, Engine, RootTransaction
from sqlalchemy.pool import ConnectionPoolEntry, NullPool, Pool, QueuePool
from sqlalchemy.util import await_only as await_
from sqlalchemy.util import greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# Sync code that `greenlet_spawn` runs can wait for a coroutine with `await_`, as SQLAlchemy's async drivers do.
__all__ = ["await_", "greenlet_spawn", "in_greenlet"]


def raise_as_sqlalchemy(connection: Connection, error: BaseException, sql: str | None = None) -> NoReturn:
    """Wrap a driver's error, tell the application's listeners, and drop the pool's connections if this one is lost."""
    connection._handle_dbapi_exception(error, sql, None, None, None)


def origin_of(engine: Engine) -> Engine | None:
    """For an engine made by `execution_options()`, the one whose pool it shares."""
    return getattr(engine, "_proxied", None)


def binds_of(session: Any) -> Iterable[Engine | Connection]:
    """What the session was given as `binds=`, which is public only since 2.1."""
    binds: dict[object, Engine | Connection] = session.binds if hasattr(session, "binds") else session._Session__binds
    return binds.values()


def null_pool_like(other: Pool, connect: Any, dialect: Any) -> NullPool:
    """It has the other pool's listeners."""
    return NullPool(connect, dialect=dialect, _dispatch=other.dispatch)


@contextmanager
def before_each_connection(hook: Callable[[Engine], object]) -> Iterator[None]:
    """Tell of any engine before its pool is asked for a connection. SQLAlchemy's events come only after that."""
    from unittest.mock import patch

    def hooked(method: Callable[..., Any], engine_at: int) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            hook(options.get("engine") or args[engine_at])
            return method(*args, **options)

        return call

    with (
        patch.object(Connection, "__init__", hooked(Connection.__init__, 1)),
        patch.object(Engine, "raw_connection", hooked(Engine.raw_connection, 0)),
    ):
        yield


def repoint(engine: Engine, parts: Mapping[str, Any]) -> dict[str, Any]:
    """Replace a live engine's `url`, `dialect` or `pool`. Returns those that it had."""
    before = {name: getattr(engine, name) for name in parts}
    for name, part in parts.items():
        setattr(engine, name, part)
    return before


class AfterCommitGate:
    """Calls a session's `after_commit` listeners only for a real commit, not for a handler's own `commit()`."""

    def __init__(self, session: "Session", is_real: Callable[[Any], bool]) -> None:
        dispatch: Any = session.dispatch
        self._listeners = dispatch.after_commit.for_modify(dispatch)  # later ones are added to this same collection
        self._is_real = is_real
        dispatch.after_commit = self

    def __call__(self, session: "Session") -> None:
        if self._is_real(session):
            self._listeners(session)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)


class InterceptedConnection(Connection):
    """A subclass decides what a statement, a begin, a commit and a rollback do.

    SQLAlchemy's events can only watch these. A proxy of the driver's connection could replace them, but only after
    the application's listeners had been told of a commit that did not happen, or had begun SQLite's transaction.
    """

    def on_execute(self, statement: object, execute: Callable[[], Any]) -> Any:
        return execute()

    def on_begin(self, begin: Callable[[], None]) -> None:
        begin()

    def on_commit(self) -> None:
        super()._commit_impl()

    def on_rollback(self) -> None:
        super()._rollback_impl()

    def on_error(self, error: BaseException, wrap_and_raise: Callable[[], NoReturn]) -> NoReturn:
        wrap_and_raise()

    def intercept_raw_endings(self, commit: Callable[[], None], rollback: Callable[[], None]) -> None:
        """Replace those of `self.connection`, which the pool's proxy would pass straight to the driver."""
        vars(self.connection).update(commit=commit, rollback=rollback)

    def restore_raw_endings(self) -> None:
        del self.connection.commit, self.connection.rollback

    def tell_listeners(self, *, commit: bool) -> None:
        """For a subclass that ends the transaction itself."""
        (self.dispatch.commit if commit else self.dispatch.rollback)(self)

    def _execute_context(self, dialect: Any, constructor: Any, statement: Any, *args: Any, **kwargs: Any) -> Any:
        execute = super()._execute_context
        return self.on_execute(statement, lambda: execute(dialect, constructor, statement, *args, **kwargs))

    def _begin_impl(self, transaction: RootTransaction) -> None:
        begin = super()._begin_impl
        self.on_begin(lambda: begin(transaction))

    def _commit_impl(self) -> None:
        self.on_commit()

    def _rollback_impl(self) -> None:
        self.on_rollback()

    def _handle_dbapi_exception(self, e: BaseException, *args: Any, **kwargs: Any) -> NoReturn:
        handle = super()._handle_dbapi_exception
        self.on_error(e, lambda: handle(e, *args, **kwargs))


class InterceptedPool(QueuePool):
    """For a subclass that must act once a connection is back in the pool: the "checkin" event comes before that."""

    _sqla_logger_namespace = "sqlalchemy.pool.impl.QueuePool"  # or it would chatter in a worker's log at INFO

    def take(self) -> ConnectionPoolEntry:
        return super()._do_get()

    def put_back(self, record: ConnectionPoolEntry) -> None:
        super()._do_return_conn(record)

    def _do_get(self) -> ConnectionPoolEntry:
        return self.take()

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        self.put_back(record)


class AsyncDriverCursor:
    """The base of a cursor that stands in for an async driver's."""

    async def _async_soft_close(self) -> None: ...
