"""Connections to SQLite."""

import os
import sqlite3
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, AsyncAdaptedQueuePool, Connection, Engine, create_engine, event

from celerybus.model.errors import BusError
from celerybus.store.backends.database import renew_after_fork
from celerybus.store.backends.sqlite import fork_gate

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

LOCK_WAIT = 30.0

_OLDEST = (3, 35)  # it brought RETURNING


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
        poolclass=fork_gate.GatedPool,
        max_overflow=-1,
        pool_use_lifo=True,
        hide_parameters=True,
        connect_args={"timeout": LOCK_WAIT},
    )
    event.listen(made, "connect", _prefer_wal)
    return renew_after_fork(fork_gate.close_before_fork(made))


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


def _driver(connection: Connection) -> Any:
    return connection.connection.driver_connection


def in_transaction(connection: Connection) -> bool:
    """SQLAlchemy may be in a transaction that the driver has not begun."""
    return bool(_driver(connection).in_transaction)


def commits_each_statement(connection: Connection) -> bool:
    return not in_transaction(connection) and _driver(connection).isolation_level is None


def file_named_by(url: URL) -> str:
    path = (url.database or "").removeprefix("file:")
    if path in ("", ":memory:") or url.query.get("mode") == "memory":
        raise BusError("An in-memory SQLite database cannot be shared with workers. Use 'sqlite:///shop.db'.")
    return os.path.realpath(os.path.expanduser(path))
