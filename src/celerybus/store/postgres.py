"""Connections to PostgreSQL."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.generators import execute
from psycopg.pq import ExecStatus, TransactionStatus
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc

from celerybus.store import forks
from celerybus.store.statements import command

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

# A dead network shows within about 20 s, not after the kernel's two hours.
_CONNECT_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}

# Our tables swing between empty and huge faster than statistics follow, and every statement of ours has its
# index. The timeouts keep a frozen process from holding up the others.
_OPENING = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL TimeZone = 'UTC'; "
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; "
    "SET LOCAL jit = off; SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '8s'"
)


_numbers = count()


class Unanswered(psycopg.OperationalError, TimeoutError):
    pass


class _Driver(psycopg.Connection[Any]):
    """A connection that can give up on a server that has gone silent."""

    patience: float | None = None
    _templates: Mapping[str, str] = MappingProxyType({})  # those that `filled` has prepared, with their names
    _direct: tuple[bytes, ...] = ()  # the statements that `run_directly` has prepared

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.patience if timeout is None else timeout)
        except psycopg.errors._WaitTimeout:
            if timeout is not None:
                raise
            self.pgconn.finish()
            raise Unanswered(f"The database did not answer within {self.patience:g} s.") from None

    # SQLAlchemy and its pool end a transaction again that `command` has ended, and psycopg is slow to notice.
    def commit(self) -> None:
        if self.pgconn.transaction_status != TransactionStatus.IDLE:
            super().commit()

    def rollback(self) -> None:
        if self.pgconn.transaction_status != TransactionStatus.IDLE:
            super().rollback()

    def command(self, sql: str) -> None:
        """Several statements in one round trip, with the BEGIN if that is still due."""
        if not self.autocommit and self.pgconn.transaction_status == TransactionStatus.IDLE:
            sql = f"BEGIN; {sql}"
        self._check_connection_ok()
        self.pgconn.send_query(sql.encode())
        if (result := self.wait(execute(self.pgconn))[-1]).status == ExecStatus.FATAL_ERROR:
            self._templates = {}  # the error may have come before a PREPARE
            raise psycopg.errors.error_from_result(result)

    def filled(self, template: str, values: Sequence[str]) -> str:
        """SQL for `command` that runs the template with these literals, keeping its plan where plans last."""
        if self.prepare_threshold is None:
            return template.format(*values)
        name = self._templates.get(template)
        preparing = ""
        if name is None:
            name = f"celerybus_{next(_numbers)}"
            self._templates = {**self._templates, template: name}
            preparing = f"PREPARE {name} AS {template.format(*(f'${n + 1}' for n in range(len(values))))}; "
        return f"{preparing}EXECUTE {name}({', '.join(values)})"

    def _deallocate(self, name: bytes | None) -> Any:
        if name is None:  # psycopg drops all prepared statements after a rollback
            self._templates = {}
        return super()._deallocate(name)

    def run_directly(self, sql: bytes, values: Sequence[bytes | None], patience: float) -> int | None:
        """Straight through libpq, which takes a third of a cursor's time. The rows changed, or None after any error."""
        self.patience, pgconn = patience, self.pgconn
        try:
            if self.prepare_threshold is None:
                pgconn.send_query_params(sql, values)
            else:
                if sql not in self._direct:
                    pgconn.send_prepare(b"celerybus_%d" % len(self._direct), sql)
                    self.wait(execute(pgconn))
                    self._direct += (sql,)
                pgconn.send_query_prepared(b"celerybus_%d" % self._direct.index(sql), values)
            result = self.wait(execute(pgconn))[-1]
        except psycopg.Error:
            return None
        return result.command_tuples if result.status == ExecStatus.COMMAND_OK else None


def _with_defaults(url: URL) -> URL:
    return url.set(query={**_CONNECT_DEFAULTS, **url.query})


def engine(url: URL, **options: Any) -> Engine:
    made = create_engine(_with_defaults(url), pool_use_lifo=True, hide_parameters=True, **options)

    @event.listens_for(made, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, params: dict[str, Any]) -> _Driver:
        return _Driver.connect(*args, **{"application_name": application_name, **params})

    event.listen(made, "connect", _mind_poolers)
    return forks.renew_after_fork(made)


def async_engine(url: URL, connections: int) -> "AsyncEngine":
    from sqlalchemy.ext.asyncio import create_async_engine

    made = create_async_engine(
        _with_defaults(url), pool_size=connections, max_overflow=0, pool_timeout=None, hide_parameters=True
    )
    event.listen(made.sync_engine, "connect", _mind_poolers)
    name_connections(made.sync_engine)
    return made


# Set in a process that holds claims, so that its transactions can be ended if it freezes.
application_name = "celerybus"


def name_connections(of: Engine) -> None:
    @event.listens_for(of, "do_connect")
    def name(_dialect: object, _record: object, _args: object, params: dict[str, Any]) -> None:
        if of.dialect.driver.startswith("psycopg") and "application_name" not in of.url.query:
            params["application_name"] = application_name


def _mind_poolers(connection: Any, record: Any) -> None:
    """A pooler makes up the process id that it reports. Behind one, prepared statements get lost."""
    driver = record.driver_connection
    cursor = connection.cursor()
    cursor.execute("SELECT pg_backend_pid()")
    if cursor.fetchone()[0] != driver.info.backend_pid:
        driver.prepare_threshold = None
    connection.rollback()


@contextmanager
def brisk_transaction(connection: Connection, patience: float) -> Iterator[None]:
    try:
        driver = _open(connection, patience)
    except exc.DBAPIError as error:
        if not error.connection_invalidated or isinstance(error.orig, Unanswered):
            raise
        connection.rollback()
        driver = _open(connection, patience)  # the pooled connection dated from before a restart
    try:
        yield
        connection.commit()
    finally:
        try:
            connection.rollback()
        finally:
            driver.patience = None


def _open(connection: Connection, patience: float) -> Any:
    driver: Any = connection.connection.driver_connection
    try:
        driver.patience = patience
        connection.begin()
        command(connection, _OPENING)
    except BaseException:
        connection.invalidate()
        raise
    return driver


def identity(connection: Connection) -> tuple[Any, ...]:
    """The same for every route to one database, and different for its copies and replicas."""
    query = "SELECT current_database(), extract(epoch FROM pg_postmaster_start_time())::text"
    return tuple(connection.exec_driver_sql(query).one())


def cut(driver: Any) -> None:
    """From any thread: end the connection, whatever its own thread is waiting for."""
    with suppress(Exception), socket.socket(fileno=os.dup(driver.fileno())) as twin:
        twin.shutdown(socket.SHUT_RDWR)
