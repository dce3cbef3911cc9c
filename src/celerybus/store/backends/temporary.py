"""For the pytest plugin: a database that is a temporary SQLite file, whichever kind the application is on."""

from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from celerybus.store.backends.sqlite.database import SqliteDatabase
from celerybus.store.sqlalchemy_internals import null_pool_like

_MARK = "celerybus test database"


class TemporaryDatabase(SqliteDatabase):
    def __init__(self, path: Path) -> None:
        super().__init__(URL.create("sqlite", database=str(path.resolve())))
        event.listen(self.engine, "connect", _hurry)

    def async_engine(self, connections: int = 0) -> AsyncEngine:
        """With no pool, since it may be used from several event loops."""
        return create_async_engine(self.url.set(drivername="sqlite+aiosqlite"), poolclass=NullPool)

    def stand_in(self, engine: Engine) -> dict[str, Any]:
        """The attributes that put an application's engine on this database."""
        if engine.dialect.name == "sqlite":  # it keeps its listeners, for the sake of pragmas such as foreign_keys
            url, dialect, its_pool = engine.url.set(database=self.url.database), engine.dialect, engine.pool
        else:
            twin = self.async_engine().sync_engine if engine.dialect.is_async else create_engine(self.url)
            url, dialect, its_pool = twin.url, twin.dialect, twin.pool

        def connect() -> Any:
            driver = dialect.connect(self.url.database, check_same_thread=False)
            _hurry(driver)
            return driver

        pool = null_pool_like(its_pool, connect, dialect)
        event.listen(pool, "connect", lambda _driver, record: record.info.update({_MARK: self}), insert=True)
        return {"url": url, "dialect": dialect, "pool": pool}

    def has(self, connection: Connection) -> bool:
        return connection.engine is self.engine or connection.info.get(_MARK) is self


def _hurry(driver: Any, _record: object = None) -> None:
    """Nothing need outlast a power cut, and a lock is mostly the test's own, which no waiting would free."""
    for pragma in ("synchronous = OFF", "busy_timeout = 2000"):
        cursor = driver.cursor()
        cursor.execute(f"PRAGMA {pragma}")
        cursor.close()
