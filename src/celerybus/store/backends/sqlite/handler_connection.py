"""A handler's connection on SQLite."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from sqlalchemy import Engine

from celerybus.store.backends.database import Database
from celerybus.store.backends.errors import brief
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.scanning import Effects
from celerybus.store.backends.sqlite import connections, errors
from celerybus.store.sqlalchemy_internals import await_

_PATIENT = "celerybus_patient"
_LONGEST_CUT = 1.0
_OF_THE_DISK = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL)


class SqliteHandlerConnection(HandlerConnection):
    _has_written = False

    def __init__(self, engine: Engine, database: Database) -> None:
        self._database = database
        super().__init__(engine)

    def start(self) -> None:
        if _PATIENT not in self.connection.info:  # an application's own engine would wait only 5 s for the lock
            self._be_patient()
            self.info[_PATIENT] = True
        super().start()

    def _be_patient(self) -> None:
        self._run(f"PRAGMA busy_timeout = {connections.LOCK_WAIT * 1000:.0f}")

    def _has_begun(self) -> bool:
        return not self.invalidated and connections.in_transaction(self)

    def _begin(self, begin: Callable[[], None]) -> None:
        """An application's "begin" listener would start SQLite's transaction too early."""

    def _before(self, effects: Effects) -> None:
        """Reads see the latest commit and hold no lock; the first write of any kind waits for the lock."""
        if effects.writes and not self._has_begun():
            self._run("BEGIN IMMEDIATE")
            self._has_written = True

    def _run(self, *statements: str) -> None:
        for statement in statements:
            self._on_driver(self.connection.cursor().execute, statement)

    def _end(self, *, commit: bool) -> None:
        self._has_written = False
        super()._end(commit=commit)

    def _clean(self) -> None:
        if self._has_begun():  # its COMMIT failed
            self._end(commit=False)

    def _with_our_settings(self, *, before_commit: bool) -> AbstractContextManager[object]:
        if self._must_close:
            self._be_patient()
        return nullcontext()

    def make_writable(self, end_savepoints: Callable[[], None]) -> None:
        if self._must_close:
            self._run("PRAGMA query_only = OFF")

    def _note(self, error: Exception) -> None:
        # BUSY_SNAPSHOT is no outage: the handler wrote while a read of its own was unfinished.
        if errors.is_outage(error) and getattr(error, "sqlite_errorname", "") != "SQLITE_BUSY_SNAPSHOT":
            self.trouble = error
        # After some errors SQLite rolls back the whole transaction, savepoints and all.
        if self._has_written and not self._has_begun() and (self._has_savepoint or self.trouble is error):
            self.lost = self.lost or brief(error)

    def was_outage(self) -> bool:
        """A handler may have waited for a lock that its own second connection had, or changed a PRAGMA."""
        code = errors.code_of(self.trouble)
        if self._was_cut:
            return True
        if code in _OF_THE_DISK:
            return not (self._must_close and code == sqlite3.SQLITE_FULL)
        if self._has_begun() or (self._must_close and code != sqlite3.SQLITE_BUSY):
            return False
        return not self._database.takes_writes()

    @property
    def _sqlite(self) -> Any:
        return getattr(self.driver, "_conn", self.driver)  # aiosqlite's own methods need the event loop

    def cancel_statement(self) -> None:
        with suppress(Exception):
            self._sqlite.interrupt()

    def invalidate(self, exception: BaseException | None = None) -> None:
        """A closed connection keeps the write lock for as long as a cancelled statement's cursor is in memory."""
        try:
            if self.dialect.is_async and not self.closed and not self.invalidated:
                with suppress(Exception):
                    await_(self._stop_and_roll_back())
        finally:
            super().invalidate(exception)

    async def _stop_and_roll_back(self) -> None:
        queued_behind = asyncio.ensure_future(self.driver.cursor())
        while not (await asyncio.wait([queued_behind], timeout=0.01))[0]:
            self.cancel_statement()
        await queued_behind.result().close()
        await self.driver.rollback()

    def cut(self) -> None:
        if self.closed:
            return
        self.lost = self.lost or "the worker gave up on it"  # no further statement starts
        self.trouble, self._was_cut, self._must_close = ConnectionError(self.lost), True, True
        deadline = time.monotonic() + _LONGEST_CUT
        while self._is_executing and time.monotonic() < deadline:
            self.cancel_statement()
            time.sleep(0.01)
        if not self._is_executing:  # SQLite would make this thread wait for the statement
            with suppress(Exception):
                self._sqlite.rollback()
