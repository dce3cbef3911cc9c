"""The connection that a handler works on."""

import asyncio
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from sqlalchemy import Connection, Engine, RootTransaction, exc
from sqlalchemy.util import await_

from celerybus.errors import BusError
from celerybus.store import sqlite
from celerybus.store.sql import is_sqlite

_AT_ONCE = nullcontext()
_KEPT = "celerybus_kept"
_PATIENT = "celerybus_patient"
_COMMIT = re.compile(rf"{sqlite.COMMENTS}(?:COMMIT|END)\b", re.IGNORECASE | re.DOTALL)


class HeldConnection(Connection):
    """Holds back commits until the engine lets one through, together with its own mark.

    To the handler's code, commit and rollback behave as usual: a commit sets a savepoint, and a later rollback
    returns to it. SQLAlchemy has no public hook that can replace a commit, hence the private methods.
    """

    _turn: asyncio.Lock | None = None
    _running: object = None  # the task whose turn it is

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.holding = True
        self.broken = False  # the database went away, and with it whatever was written
        self._has_kept = False
        self.driver: Any = self.connection.driver_connection
        self.backend_pid: int | None = None
        if not is_sqlite(self):
            self.backend_pid = getattr(getattr(self.driver, "info", None), "backend_pid", None)
            if getattr(self.driver, "autocommit", False):
                self.execution_options(isolation_level="READ COMMITTED")
        elif _PATIENT not in self.info:  # an application's own engine would wait only 5 s for the lock
            self._run(f"PRAGMA busy_timeout = {sqlite.LOCK_WAIT * 1000:.0f}")
            self.info[_PATIENT] = True

    def _execute_context(self, dialect: Any, constructor: Any, statement: Any, *args: Any, **kwargs: Any) -> Any:
        sql = str(statement)
        if _COMMIT.match(sql):
            raise BusError("A handler's writes commit with its delivery, so it cannot run COMMIT as SQL.")
        with self._in_turn() if dialect.is_async else _AT_ONCE:
            # Reads see the latest commit and hold no lock; the first write of any kind waits for the lock.
            if dialect.name == "sqlite" and not sqlite.in_transaction(self) and not sqlite.is_read(sql):
                self._run("BEGIN IMMEDIATE")
            return super()._execute_context(dialect, constructor, statement, *args, **kwargs)

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """An async handler may gather statements. None may begin a second transaction, or outlast the handler's."""
        if not self.dialect.is_async or self._running is asyncio.current_task():
            yield
            return
        self._turn = self._turn or asyncio.Lock()
        await_(self._turn.acquire())
        self._running = asyncio.current_task()
        try:
            yield
        finally:
            self._running = None
            self._turn.release()

    def _begin_impl(self, transaction: RootTransaction) -> None:
        # An application's "begin" listener would start SQLite's transaction too early.
        if not is_sqlite(self):
            super()._begin_impl(transaction)

    def commit(self) -> None:
        """Ending the transaction here would leave the session that began it unable to commit."""
        if self.holding and self.in_transaction() and not self.in_nested_transaction():
            self._commit_impl()
        else:
            super().commit()

    def _commit_impl(self) -> None:
        if not self.holding:
            super()._commit_impl()
            self._has_kept = False
        elif not is_sqlite(self) or sqlite.in_transaction(self):
            self._run(f"SAVEPOINT {_KEPT}")
            self._has_kept = True

    def _rollback_impl(self) -> None:
        if self.holding and self._has_kept and not self.invalidated:
            self._run(f"ROLLBACK TO SAVEPOINT {_KEPT}")
        else:
            super()._rollback_impl()

    def _run(self, statement: str) -> None:
        try:
            self.connection.cursor().execute(statement)
        except BaseException as error:
            self._handle_dbapi_exception(error, statement, None, None, None)

    def _handle_dbapi_exception(self, e: BaseException, *args: Any, **kwargs: Any) -> Any:
        try:
            super()._handle_dbapi_exception(e, *args, **kwargs)
        finally:
            out_of_service = str(getattr(e, "sqlstate", None) or getattr(e, "pgcode", None)).startswith(
                ("53100", "57P", "25006")  # a full disk, a shutdown, a standby
            )
            self.broken |= isinstance(e, Exception) and (self.invalidated or out_of_service or sqlite.is_outage(e))

    def discard(self) -> None:
        """Roll back everything since the last real commit, what the handler "committed" too."""
        had_kept, self._has_kept = self._has_kept, False
        self.rollback()
        if had_kept and not self.invalidated:
            super()._rollback_impl()

    def release(self) -> None:
        with self._in_turn():
            try:
                self.discard()
            except exc.SQLAlchemyError:
                self.invalidate()
            self.close()

    def cancel_statement(self) -> None:
        """From any thread. A statement would otherwise go on, with its locks, after its client has left."""
        with suppress(Exception):
            driver = getattr(self.driver, "_conn", self.driver)  # aiosqlite's own method needs the event loop
            if isinstance(driver, sqlite3.Connection):
                driver.interrupt()
            else:
                driver.cancel()

    def cut(self) -> None:
        """From any thread: make the server end the transaction."""
        if not is_sqlite(self):
            from celerybus.store import postgres

            postgres.cut(self.driver)
