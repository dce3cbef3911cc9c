"""A database that is an SQLite file."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine, exc

from celerybus.store.backends.database import PATIENCE, Database
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.sqlite import connections, purging
from celerybus.store.backends.sqlite.connections import async_engine
from celerybus.store.backends.sqlite.handler_connection import SqliteHandlerConnection

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

_PROBE_WAIT_MS = 250
_SHORT_WAIT_MS = 20  # in a longer wait, SQLite backs off to asking every 100 ms


class SqliteDatabase(Database):
    has_server = False
    has_one_writer = True
    makes_tables_on_first_use = True

    def _make_engine(self) -> Engine:
        return connections.engine(self.url)

    def async_engine(self, connections: int) -> "AsyncEngine":
        return async_engine(self.url, connections)

    def twin(self) -> Database:
        return SqliteDatabase(self.url)

    def transaction(self, *, writes: bool = True, patience: float = PATIENCE) -> AbstractContextManager[Connection]:
        return self._asking_often(patience) if writes and patience < PATIENCE else self.unhurried(writes=writes)

    @contextmanager
    def unhurried(self, *, writes: bool = True) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection

    def heartbeat_transaction(self, patience: float) -> AbstractContextManager[Connection]:
        return self._asking_often(connections.LOCK_WAIT)

    @contextmanager
    def _asking_often(self, patience: float) -> Iterator[Connection]:
        """The write lock goes to whoever asks at the right moment, so this asks far more often than the rest."""
        with self.engine.begin() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_SHORT_WAIT_MS}")
            try:
                _take_write_lock(connection, patience)
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {connections.LOCK_WAIT * 1000:.0f}")
            yield connection

    def handler_connection(self, engine: Engine) -> HandlerConnection:
        return SqliteHandlerConnection(engine, self)

    def is_reached_by(self, connection: Connection) -> bool:
        path: str = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        return bool(path) and os.path.realpath(path) == self.url.database

    def is_in_transaction(self, connection: Connection) -> bool:
        return connections.in_transaction(connection)

    def script_opening(self, *, is_first: bool) -> list[str]:
        return ["BEGIN IMMEDIATE"]

    def purge_unused_space(self) -> bool:
        return purging.purge(self.engine)

    def exists(self) -> bool:
        return os.path.exists(self.url.database or "")

    def takes_writes(self, server_life: str | None = None) -> bool:
        try:
            with self.engine.connect() as connection:
                try:
                    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_PROBE_WAIT_MS}")
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                    connection.exec_driver_sql("UPDATE bus_version SET version_num = version_num")
                finally:
                    connection.invalidate()
        except exc.SQLAlchemyError:
            return False
        return True


def _take_write_lock(connection: Connection, patience: float) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        except exc.OperationalError as error:
            if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
        else:
            return
