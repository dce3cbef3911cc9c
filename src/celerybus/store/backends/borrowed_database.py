"""For the pytest plugin: a database that is one connection of a test, whose transaction is rolled back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Engine

from celerybus.model.errors import BusError
from celerybus.store.backends.borrowed import Borrowed, Lender
from celerybus.store.backends.database import Database

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine


class BorrowedDatabase(Database):
    """Each backend combines this with its own `Database`."""

    def __init__(self, lender: Lender, *, commits_each_statement: bool) -> None:
        if commits_each_statement:
            raise BusError("The test's connection commits each statement, so nothing could be rolled back.")
        super().__init__(lender.connection.engine.url)
        self._lender = lender

    @property
    def really_commits(self) -> bool:
        """Whether the test has no transaction, so that it must clean up after itself."""
        return self._lender.is_idle()

    def _make_engine(self) -> Engine:
        return self._lender.engine(is_async=False)

    def async_engine(self, connections: int = 0) -> "AsyncEngine":
        from sqlalchemy.ext.asyncio import AsyncEngine

        return AsyncEngine(self._lender.engine(is_async=True))

    @contextmanager
    def transaction(self, **_: Any) -> Iterator[Connection]:
        """Without the engine's time-outs and planner settings, which would last until the test's transaction ends."""
        with self.engine.begin() as connection, self.as_the_bus(connection, located=False):
            yield connection

    contended = unhurried = transaction

    def emit_at_once(self, *_: Any, **__: Any) -> bool:
        return False  # nothing may commit by itself, or go past the lender to the driver

    def adopt(self, engine: Engine) -> None:
        """There is only the test's connection."""

    def purge_unused_space(self) -> bool:
        return True  # the test's transaction is still open

    def exists(self) -> bool:
        return True

    def takes_writes(self, server_life: str | None = None) -> bool:
        return True

    def stand_in(self, engine: Engine) -> dict[str, Any]:
        """The attributes that put an application's engine on this database."""
        twin = self._lender.engine(is_async=engine.dialect.is_async)
        return {"url": twin.url, "dialect": twin.dialect, "pool": twin.pool}

    def has(self, connection: Connection) -> bool:
        driver: object = connection.connection.dbapi_connection
        return driver is self._lender.driver or (isinstance(driver, Borrowed) and driver.lender is self._lender)
