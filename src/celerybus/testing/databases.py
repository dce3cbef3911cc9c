"""The two kinds of database that a test runs on: a temporary SQLite file, or a transaction that is rolled back."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, create_engine, event
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from celerybus.store import schema
from celerybus.store.backends.borrowed import Borrowed, Lender
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.postgresql import scope
from celerybus.store.database import Database

_MARK = "celerybus test database"


class TemporaryDatabase(Database):
    def __init__(self, folder: str) -> None:
        path = Path(folder, "test.db")
        path.write_bytes(_empty_tables())
        super().__init__(f"sqlite:///{path}")
        event.listen(self.engine, "connect", _hurry)

    def async_engine(self, connections: int = 0) -> AsyncEngine:
        """With no pool, since it may be used from several event loops."""
        return create_async_engine(self.url.set(drivername="sqlite+aiosqlite"), poolclass=NullPool)

    def stand_in(self, engine: Engine) -> dict[str, Any]:
        """The attributes that put an application's engine on this database."""
        if engine.dialect.name == "sqlite":  # it keeps its listeners, for the sake of pragmas such as foreign_keys
            url, dialect, listeners = engine.url.set(database=self.url.database), engine.dialect, engine.pool.dispatch
        else:
            twin = self.async_engine().sync_engine if engine.dialect.is_async else create_engine(self.url)
            url, dialect, listeners = twin.url, twin.dialect, twin.pool.dispatch

        def connect() -> Any:
            driver = dialect.connect(self.url.database, check_same_thread=False)
            _hurry(driver)
            return driver

        pool = NullPool(connect, dialect=dialect, _dispatch=listeners)
        event.listen(pool, "connect", lambda _driver, record: record.info.update({_MARK: self}), insert=True)
        return {"url": url, "dialect": dialect, "pool": pool}

    def has(self, connection: Connection) -> bool:
        return connection.engine is self.engine or connection.info.get(_MARK) is self


class BorrowedDatabase(Database):
    def __init__(self, lender: Lender, schema: str | None = None) -> None:
        self._lender = lender
        self.url = lender.connection.engine.url
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.schema = None if self.is_sqlite else schema

    @cached_property
    def engine(self) -> Engine:
        return self._lender.engine(is_async=False)

    @cached_property
    def autocommit(self) -> Engine:
        raise NotImplementedError("Nothing may commit on its own here.")  # so an emit takes the usual path

    def async_engine(self, connections: int = 0) -> AsyncEngine:
        return AsyncEngine(self._lender.engine(is_async=True))

    @contextmanager
    def transaction(self, **_: Any) -> Iterator[Connection]:
        """Without the engine's time-outs and planner settings, which would last until the test's transaction ends."""
        with self.engine.begin() as connection:
            if self.is_sqlite:
                yield connection
            else:  # the test may have chosen a role or a search path of its own
                with scope.within(connection, (vars(self).get("home") or scope.Home(self.schema)).for_callers):
                    yield connection

    unhurried = transaction

    def adopt(self, engine: Engine) -> None:
        """There is only the test's connection."""

    def handler_connection(self, engine: Engine) -> HandlerConnection:
        if self.is_sqlite:
            return super().handler_connection(engine)
        from celerybus.store.backends.postgresql.borrowed import BorrowedHandlerConnection

        return BorrowedHandlerConnection(engine, self)

    def takes_writes(self, server_life: str | None = None) -> bool:
        return True

    def stand_in(self, engine: Engine) -> dict[str, Any]:
        twin = self._lender.engine(is_async=engine.dialect.is_async)
        return {"url": twin.url, "dialect": twin.dialect, "pool": twin.pool}

    def has(self, connection: Connection) -> bool:
        driver: object = connection.connection.dbapi_connection
        return driver is self._lender.driver or (isinstance(driver, Borrowed) and driver.lender is self._lender)


TestDatabase = TemporaryDatabase | BorrowedDatabase


@cache
def _empty_tables() -> bytes:
    """Migrating takes far longer than copying."""
    with TemporaryDirectory() as folder:
        with closing(Database(f"sqlite:///{folder}/empty.db")) as database, database.transaction() as connection:
            schema.upgrade(connection)
        return Path(folder, "empty.db").read_bytes()


def _hurry(driver: Any, _record: object = None) -> None:
    """Nothing need outlast a power cut, and a lock is mostly the test's own, which no waiting would free."""
    for pragma in ("synchronous = OFF", "busy_timeout = 2000"):
        cursor = driver.cursor()
        cursor.execute(f"PRAGMA {pragma}")
        cursor.close()
