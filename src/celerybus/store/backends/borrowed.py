"""For the pytest plugin: many connections on one that a test holds, whose transactions are savepoints in its own."""

import asyncio
import copy
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, NullPool

from celerybus.model.errors import BusError
from celerybus.store.sqlalchemy_internals import AsyncDriverCursor, await_, greenlet_spawn, in_greenlet

T = TypeVar("T")

_BEGIN = re.compile(r"\s*BEGIN\b", re.IGNORECASE)
_ENDING = re.compile(r"(?:^|;)\s*(COMMIT|ROLLBACK)[\s;]*$", re.IGNORECASE)
_READ = re.compile(r"\s*(SELECT|PRAGMA)\b", re.IGNORECASE)


class Lender:
    def __init__(
        self,
        connection: Connection,
        loop: asyncio.AbstractEventLoop | None = None,
        *,
        is_idle: Callable[[], bool] = lambda: False,
    ) -> None:
        """`loop` is where an async driver's connection lives. While it `is_idle`, the test has no transaction open."""
        self.connection, self._loop, self.is_idle = connection, loop, is_idle
        self._sharing: set[object] = set()  # the borrowers of a transaction that was begun for them
        driver: Any = connection.connection.dbapi_connection
        self.driver = driver
        self.savepoints: list[str] = []
        self.numbers = count()

    def engine(self, *, is_async: bool) -> Engine:
        """Sync and async code alike can use it, whichever kind the driver is."""
        dialect = copy.copy(self.connection.dialect)
        dialect.is_async = is_async
        creator: Any = lambda: Borrowed(self)  # noqa: E731
        return Engine(NullPool(creator), dialect, self.connection.engine.url)

    def call(self, work: Callable[[], T]) -> T:
        if self._loop is None:
            return work()
        if running_loop() is not self._loop:
            return asyncio.run_coroutine_threadsafe(greenlet_spawn(work), self._loop).result()
        if not in_greenlet():
            raise BusError("The test's connection is async, so use the async forms, such as `await testbus.adrain()`.")
        return work()

    def run(self, statement: str) -> None:
        def execute() -> None:
            cursor = self.driver.cursor()
            cursor.execute(statement)
            cursor.close()

        self.call(execute)

    def join(self, borrower: object) -> None:
        if self.is_idle():
            if not self._sharing:
                self.run("BEGIN")
            self._sharing.add(borrower)

    def leave(self, borrower: object) -> None:
        if borrower in self._sharing:
            self._sharing.remove(borrower)
            if not self._sharing:
                self.run("COMMIT")


class Borrowed:
    """A driver's connection, to SQLAlchemy. Only a write opens its savepoint, so a reader's rollback undoes nothing."""

    in_transaction = True
    autocommit = False

    def __init__(self, lender: Lender) -> None:
        lender.call(bool)  # refuses a sync caller now, before SQLAlchemy would wrap the error in its own
        self.lender = lender
        self._savepoint = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lender.driver, name)

    def cursor(self, *_: object, **__: object) -> "_Cursor":
        return _Cursor(self)

    @property
    def lent(self) -> Any:
        """Another ORM's own connection, for statements that do not pass through here but must be in the savepoint."""
        self._begin()
        return self.lender.driver.lent

    def _begin(self) -> None:
        lender = self.lender
        lender.join(self)
        if self._savepoint not in lender.savepoints:
            self._savepoint = f"celerybus_test_{next(lender.numbers)}"
            lender.run(f"SAVEPOINT {self._savepoint}")
            lender.savepoints.append(self._savepoint)

    def perform(self, statement: str, execute: Callable[[], object]) -> None:
        lender = self.lender
        if _BEGIN.match(statement):
            return
        alone = self._savepoint not in lender.savepoints and _READ.match(statement)
        self._begin()  # a read needs a savepoint too: on PostgreSQL its error would end all
        try:
            lender.call(execute)
        except Exception:
            if alone:
                self._undo()
            raise
        if alone:
            self._release()

    def commit(self) -> None:
        self._release()
        self.lender.leave(self)

    def rollback(self) -> None:
        self._undo()
        self.lender.leave(self)

    def _release(self) -> None:
        savepoints = self.lender.savepoints
        if self._savepoint in savepoints:
            is_innermost = savepoints[-1] == self._savepoint
            savepoints.remove(self._savepoint)
            if is_innermost:  # otherwise releasing it would release another connection's too
                self.lender.run(f"RELEASE SAVEPOINT {self._savepoint}")

    def _undo(self) -> None:
        savepoints = self.lender.savepoints
        if self._savepoint in savepoints:
            del savepoints[savepoints.index(self._savepoint) + 1 :]
            self.lender.run(f"ROLLBACK TO SAVEPOINT {self._savepoint}")
            self._release()

    close = rollback


class _Cursor(AsyncDriverCursor):
    def __init__(self, connection: Borrowed) -> None:
        self._connection = connection
        self._cursor = connection.lender.call(connection.lender.driver.cursor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def execute(self, statement: str, *args: object, **_tuning: object) -> None:
        # A COMMIT or ROLLBACK at the end, as the engine sends, must end the savepoint and not the test's transaction.
        ending = _ENDING.search(statement)
        rest = statement[: ending.start()] if ending else statement
        if rest:
            self._connection.perform(rest, lambda: self._cursor.execute(rest, *args))
        if ending:
            getattr(self._connection, ending[1].lower())()
        _seem_async()

    def executemany(self, statement: str, *args: object) -> None:
        self._connection.perform(statement, lambda: self._cursor.executemany(statement, *args))
        _seem_async()

    def close(self) -> None:
        if in_greenlet() or running_loop() is None:
            self._connection.lender.call(self._cursor.close)


def running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def _seem_async() -> None:
    """An AsyncConnection refuses a driver that awaits nothing, so await something that never suspends."""

    async def nothing() -> None: ...

    if in_greenlet():
        await_(nothing())
