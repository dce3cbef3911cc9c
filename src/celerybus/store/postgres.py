"""Connections to PostgreSQL."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc

from celerybus.store import forks, tuning
from celerybus.store.driver import Driver, Unanswered
from celerybus.store.statements import guarded

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

_CONNECT_DEFAULTS = {
    "client_encoding": "utf8",
    # A dead network shows within about 20 s, not after the kernel's two hours.
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}


def _with_defaults(url: URL) -> URL:
    return url.set(query={**_CONNECT_DEFAULTS, **url.query})


def engine(url: URL, **options: Any) -> Engine:
    made = create_engine(_with_defaults(url), pool_use_lifo=True, hide_parameters=True, **options)

    @event.listens_for(made, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, params: dict[str, Any]) -> Driver:
        return Driver.connect(*args, **{"application_name": application_name, **params})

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


def _open(connection: Connection, patience: float) -> Driver:
    driver = cast(Driver, connection.connection.driver_connection)
    try:
        driver.patience = patience
        connection.begin()
        driver.begin(b"BEGIN ISOLATION LEVEL READ COMMITTED")
        driver.queue(tuning.OWN_TRANSACTION)
        if driver.may_be_gone:  # better to learn it now, while another can take its place
            guarded(connection, "BEGIN", driver.exchange)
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
