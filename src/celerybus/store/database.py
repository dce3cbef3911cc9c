"""The bus's database: its engines, its own transactions, and what counts as an outage."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine, PoolProxiedConnection, exc

from celerybus.store import sqlite, terminating
from celerybus.store.urls import database_url

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

PATIENCE = 15.0


class Database:
    def __init__(self, url: object) -> None:
        self.url = database_url(url)
        self.is_sqlite = self.url.drivername == "sqlite"

    @cached_property
    def _at_hand(self) -> dict[int, PoolProxiedConnection]:
        return {}  # by process id, so that a forked child leaves its parent's alone

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string()

    @cached_property
    def engine(self) -> Engine:
        if self.is_sqlite:
            return sqlite.engine(self.url)
        from celerybus.store import postgres

        # Never waits for a connection: a heartbeat must not queue behind handlers.
        return postgres.engine(self.url, max_overflow=-1)

    @cached_property
    def autocommit(self) -> Engine:
        """PostgreSQL only: for a single statement, which then takes a single round trip."""
        from celerybus.store import postgres

        return postgres.engine(self.url, isolation_level="AUTOCOMMIT", pool_reset_on_return=None, max_overflow=5)

    def take_autocommit(self) -> PoolProxiedConnection:
        try:
            return self._at_hand.pop(os.getpid())
        except KeyError:
            return self.autocommit.raw_connection()

    def keep_autocommit(self, connection: PoolProxiedConnection) -> None:
        """One stays at hand, because a trip to the pool is a tenth of an emit's time."""
        if self._at_hand.setdefault(os.getpid(), connection) is not connection:
            connection.close()

    def async_engine(self, connections: int) -> "AsyncEngine":
        if self.is_sqlite:
            return sqlite.async_engine(self.url, connections)
        from celerybus.store import postgres

        return postgres.async_engine(self.url, connections)

    @contextmanager
    def transaction(self, *, writes: bool = True, patience: float = PATIENCE) -> Iterator[Connection]:
        """A short transaction of the engine's own, in which no statement waits for long."""
        if self.is_sqlite:
            with self.unhurried(writes=writes) as connection:
                yield connection
        else:
            from celerybus.store import postgres

            with self.engine.connect() as connection, postgres.brisk_transaction(connection, patience):
                yield connection

    @contextmanager
    def unhurried(self, *, writes: bool = True) -> Iterator[Connection]:
        """A transaction for an operator's request, which may scan and may take its time."""
        with self.engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection

    def introduce(self, process_id: int) -> None:
        """Name this process's connections from now on, so that another can end them if it freezes."""
        if not self.is_sqlite:
            from celerybus.store import postgres

            postgres.application_name = terminating.application_name(process_id)
            self.engine.dispose()

    def name_connections(self, engine: Engine) -> None:
        if not self.is_sqlite:
            from celerybus.store import postgres

            postgres.name_connections(engine)

    def close(self) -> None:
        if kept := self._at_hand.pop(os.getpid(), None):
            kept.close()
        for name in ("engine", "autocommit"):
            if name in vars(self):
                getattr(self, name).dispose()


def is_outage(error: BaseException) -> bool:
    """Whether an error from a statement of ours says that the database is away, full or busy."""
    if isinstance(error, exc.TimeoutError):
        return True
    if not isinstance(error, exc.DBAPIError):
        return False
    if type(error.orig).__module__ == "sqlite3":
        return sqlite.is_outage(error.orig)
    read_only_standby = getattr(error.orig, "sqlstate", None) == "25006"
    return error.connection_invalidated or isinstance(error, exc.OperationalError) or read_only_standby


def is_refusal(error: BaseException) -> bool:
    """Whether waiting for the database cannot help. libpq gives no code for an error while connecting."""
    words = (
        "authentication failed",
        "does not exist",
        "no password supplied",
        "pg_hba.conf",
        "invalid ",
        "unable to open",
    )
    return any(word in brief(error) for word in words)


def is_silence(error: BaseException) -> bool:
    """Whether the server never answered, as against refusing or hanging up."""
    return isinstance(getattr(error, "orig", None), TimeoutError)


def brief(error: BaseException) -> str:
    """The driver's own first line, without the statement."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
