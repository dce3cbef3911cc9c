"""Connections to PostgreSQL."""

import os
import select
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet

import psycopg
from sqlalchemy import URL, Connection, Dialect, Engine, create_engine, event, exc

from celerybus.model import forks
from celerybus.store.backends.database import renew_after_fork
from celerybus.store.backends.postgresql import errors, terminating
from celerybus.store.backends.postgresql.cursor import Cursor, send_by_driver
from celerybus.store.backends.postgresql.driver import TRUSTED_FOR, Driver
from celerybus.store.backends.postgresql.libpq import Unanswered
from celerybus.store.backends.postgresql.spelling import quoted_name
from celerybus.store.backends.postgresql.urls import SCHEMA_OPTIONS
from celerybus.store.backends.statements import guarded, is_idle

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

DEFAULT_SCHEMA = "celerybus_default_schema"  # in a connection's `info`: what the URL's `schema=` asks for
_USED_AT = "celerybus_used_at"
_PING_PATIENCE = 5.0

CONNECT_DEFAULTS = {
    "client_encoding": "utf8",
    # A dead network shows within about 20 s, not after the kernel's two hours.
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}


# When this process last failed to open a connection to each database.
unreachable_at: dict[URL, float] = {}

# Open, and not yet handed to anyone who could cut them. libpq's timeout does not cover their first statements.
_being_set_up: WeakSet[Any] = WeakSet()
forks.in_child(_being_set_up.clear)


def _for_libpq(url: URL) -> URL:
    query = {**CONNECT_DEFAULTS, **url.query, "client_encoding": "utf8"}  # no other carries every payload
    return url.set(query=query).difference_update_query(SCHEMA_OPTIONS)


def engine(url: URL, **options: Any) -> Engine:
    made = create_engine(_for_libpq(url), pool_use_lifo=True, hide_parameters=True, **options)

    @event.listens_for(made, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, params: dict[str, Any]) -> Driver:
        try:
            return Driver.connect(*args, **named({**params, "cursor_factory": Cursor, "prepare_threshold": None}))
        except psycopg.OperationalError as error:
            if not errors.is_crowded(error):
                unreachable_at[url] = time.monotonic()
            raise

    send_by_driver(made)
    _set_up_connections(made, url)
    return renew_after_fork(made)


def async_engine(url: URL, connections: int) -> "AsyncEngine":
    from sqlalchemy.ext.asyncio import create_async_engine

    made = create_async_engine(
        _for_libpq(url), pool_size=connections, max_overflow=0, pool_timeout=None, hide_parameters=True
    )
    _set_up_connections(made.sync_engine, url)
    name_connections(made.sync_engine)
    return made


def named(params: dict[str, Any]) -> dict[str, Any]:
    chosen, process_id = params.get("application_name"), terminating.own.id
    name = (chosen or "celerybus") if process_id is None else terminating.application_name(process_id, chosen)
    return {**params, "application_name": name}


def name_connections(of: Engine) -> None:
    chosen: dict[str, Any] = {}

    @event.listens_for(of, "do_connect")
    def name(_dialect: object, _record: object, _args: object, params: dict[str, Any]) -> None:
        if of.dialect.driver.startswith("psycopg"):
            # Some releases of SQLAlchemy give every connection the same dictionary.
            chosen.setdefault("application_name", params.get("application_name"))
            params.update(named(chosen))


def reported(driver: Any, setting: str) -> str | None:
    """One of the few settings whose changes the server reports, so that reading it takes no round trip."""
    if isinstance(driver, Driver):  # a tenth of the time
        found = driver.pgconn.parameter_status(setting.encode())
        return None if found is None else found.decode(errors="replace")
    value: str | None = driver.info.parameter_status(setting) if hasattr(driver, "info") else None
    return value


def needs_utf8(driver: Any) -> bool:
    """Whether it is in another encoding, and would follow a change on the server, which psycopg2 does not."""
    return hasattr(driver, "pgconn") and driver.pgconn.parameter_status(b"client_encoding") != b"UTF8"


def tag_if_renamed(driver: Any) -> int | None:
    """This process's id, to tag a transaction with, unless the connection's name already has it."""
    process_id = terminating.own.id
    if process_id is None or (reported(driver, "application_name") or "").endswith(f"celerybus {process_id}"):
        return None
    return process_id


def _set_up_connections(of: Engine, url: URL) -> None:
    event.listen(of, "connect", lambda _, record: _being_set_up.add(record.driver_connection), insert=True)
    event.listen(of, "connect", partial(_set_up, url))


def cut_those_being_set_up() -> None:
    for driver in _being_set_up.copy():
        cut(driver)


def _set_up(url: URL, connection: Any, record: Any) -> None:
    driver = record.driver_connection
    cursor = connection.cursor()
    cursor.execute("SELECT pg_backend_pid()")
    # A pooler makes up the process id that it reports. Behind one, prepared statements and most settings get lost.
    is_pooled = cursor.fetchone()[0] != driver.info.backend_pid
    if isinstance(driver, Driver):
        driver.prepares = not is_pooled
    elif is_pooled:
        driver.prepare_threshold = None
    if not str(reported(driver, "DateStyle")).startswith("ISO"):
        cursor.execute("SET DateStyle TO ISO")  # psycopg reads no other; the order of day and month in input stays
    if schema := url.query.get("schema"):
        record.info[DEFAULT_SCHEMA] = schema
        if not is_pooled:
            cursor.execute(f"SET search_path TO {quoted_name(str(schema))}")
    cursor.close()
    connection.commit()
    note_use(record)
    _being_set_up.discard(driver)


def note_use(pooled: Any) -> None:
    pooled.info[_USED_AT] = time.monotonic()


def is_alive(pooled: Any, driver: Any, dialect: Dialect) -> bool:
    """Asks the server only if the connection has lain idle, or has something to read, such as a shutdown notice."""
    is_ours = isinstance(driver, Driver)
    try:
        if not is_idle(driver):
            return not getattr(driver, "closed", False)  # a listener has just used it
        if is_ours:
            if driver.may_be_gone:
                driver.patience = _PING_PATIENCE
                driver.ping()
            return True
        if time.monotonic() - pooled.info.get(_USED_AT, -TRUSTED_FOR) < TRUSTED_FOR and not _has_news(driver):
            return True
        return dialect.do_ping(pooled.dbapi_connection)
    except dialect.loaded_dbapi.Error:
        return False
    finally:
        if is_ours:
            driver.patience = None


def _has_news(driver: Any) -> bool:
    if not hasattr(driver, "fileno"):
        return True
    poll = select.poll()
    poll.register(driver.fileno(), select.POLLIN)
    return bool(poll.poll(0))


@contextmanager
def own_transaction(connection: Connection, opening: Sequence[bytes], patience: float | None) -> Iterator[None]:
    """`opening` are the statements that give it its settings."""
    try:
        driver = _open(connection, opening, patience)
    except exc.DBAPIError as error:
        if not error.connection_invalidated or isinstance(error.orig, Unanswered):
            raise
        connection.rollback()
        driver = _open(connection, opening, patience)  # the pooled connection dated from before a restart
    try:
        yield
        connection.commit()
    finally:
        try:
            connection.rollback()
        finally:
            driver.patience = None


def _open(connection: Connection, opening: Sequence[bytes], patience: float | None) -> Driver:
    driver = cast(Driver, connection.connection.driver_connection)
    try:
        driver.patience = patience
        connection.begin()
        driver.begin(b"BEGIN ISOLATION LEVEL READ COMMITTED")
        for statement in opening:
            driver.queue(statement)
        if driver.may_be_gone:  # better to learn it now, while another connection can still be used
            guarded(connection, "BEGIN", driver.exchange)
    except BaseException:
        connection.invalidate()
        raise
    return driver


def cut(driver: Any) -> None:
    """From any thread: end the connection, whatever its own thread is waiting for."""
    with suppress(Exception), socket.socket(fileno=os.dup(driver.fileno())) as twin:
        twin.shutdown(socket.SHUT_RDWR)
