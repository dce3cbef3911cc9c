"""Connections to SQLite, and the habits of its driver that would break a promise."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from sqlalchemy import URL, AsyncAdaptedQueuePool, Connection, Engine, create_engine, event
from sqlalchemy.dialects.sqlite.base import SQLiteDialect

from celerybus.model.errors import BusError
from celerybus.store import forks

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

LOCK_WAIT = 30.0

_OLDEST = (3, 35)  # it brought RETURNING
_GLANCE_MS = 250


def engine(url: URL) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST:
        found = ".".join(map(str, sqlite3.sqlite_version_info))
        raise BusError(
            f"celerybus needs SQLite 3.35 or later, and this Python has {found}. Upgrade, or use PostgreSQL."
        )
    folder = os.path.dirname(url.database or "")
    if not os.path.isdir(folder):
        raise BusError(f"The folder of the SQLite database, {folder}, does not exist.")
    made = create_engine(
        url,
        poolclass=forks.GatedPool,
        max_overflow=-1,
        pool_use_lifo=True,
        hide_parameters=True,
        connect_args={"timeout": LOCK_WAIT},
    )
    event.listen(made, "connect", _prefer_wal)
    return forks.close_before_fork(made)


def async_engine(url: URL, connections: int) -> "AsyncEngine":
    from sqlalchemy.ext.asyncio import create_async_engine

    return create_async_engine(
        url.set(drivername="sqlite+aiosqlite"),
        poolclass=AsyncAdaptedQueuePool,
        pool_size=connections,
        max_overflow=0,
        pool_timeout=None,
        hide_parameters=True,
        connect_args={"timeout": LOCK_WAIT},
    )


def _prefer_wal(driver: sqlite3.Connection, _record: object) -> None:
    # The switch fails while another connection writes; then a later connection makes it.
    with suppress(sqlite3.OperationalError):
        driver.execute("PRAGMA journal_mode = WAL")
    # A burst's log is otherwise kept at its largest size for ever.
    driver.execute("PRAGMA journal_size_limit = 16777216")


def try_to_write(connection: Connection) -> None:
    """Raises if the file is locked or read-only. It changes nothing, and closes the connection."""
    try:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {_GLANCE_MS}")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        connection.exec_driver_sql("UPDATE bus_version SET version_num = version_num")
    finally:
        connection.invalidate()


def _driver(connection: Connection) -> Any:
    return connection.connection.driver_connection


def in_transaction(connection: Connection) -> bool:
    """SQLAlchemy may be in a transaction that the driver has not begun."""
    return bool(_driver(connection).in_transaction)


def commits_each_statement(connection: Connection) -> bool:
    return not in_transaction(connection) and _driver(connection).isolation_level is None


def file_of(connection: Connection) -> str:
    path: str = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
    return os.path.realpath(path) if path else ""


# For each bus, whether a connection is on its database.
savepoint_guards: WeakKeyDictionary[Any, Callable[[Any, Connection], bool]] = WeakKeyDictionary()


@event.listens_for(SQLiteDialect, "do_execute")
def _begin_before_savepoint(cursor: Any, statement: str, _parameters: object, context: Any) -> None:
    """The driver begins no transaction for a savepoint, whose work would then survive the outer rollback."""
    if statement.startswith("SAVEPOINT ") and context is not None:
        connection = context.root_connection
        if (
            not in_transaction(connection)
            and not commits_each_statement(connection)
            and any(is_ours(owner, connection) for owner, is_ours in list(savepoint_guards.items()))
        ):
            cursor.execute("BEGIN")
