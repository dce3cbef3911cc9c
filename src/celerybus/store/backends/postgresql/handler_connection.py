"""A handler's connection on PostgreSQL."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Engine, exc

from celerybus.model.errors import BusError
from celerybus.store.backends.database import Database
from celerybus.store.backends.errors import brief
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.postgresql import connections, errors, resets, terminating
from celerybus.store.backends.postgresql.scope import Home, scope_of
from celerybus.store.backends.postgresql.spelling import quoted_name, quoted_text
from celerybus.store.backends.scanning import Effects
from celerybus.store.backends.statements import own_driver, plainly

_PARAMETER = re.compile(r"\$(\d+)")
_IS_READ_ONLY = "SELECT current_setting('transaction_read_only') = 'on', txid_current_if_assigned() IS NOT NULL"


class PostgresHandlerConnection(HandlerConnection):
    _baseline: resets.Baseline | None = None
    _leave: str | None = None  # while the bus's settings are in force, the statement that brings the handler's back
    _is_open = False
    _needs_reset = False
    _has_queried = False
    _is_tagged = False
    _may_be_read_only = False

    def __init__(self, engine: Engine, database: Database, home: Callable[[], Home]) -> None:
        self._database, self._home = database, home
        self._since = time.monotonic()
        self.unsent: list[str] = []  # they go out with the next statement
        self._lasting = resets.Lasting(self._read_settings)
        super().__init__(engine)

    def is_alive(self) -> bool:
        return connections.is_alive(self.connection, self.driver, self.dialect)

    def start(self) -> None:
        pooled = self.connection
        self._baseline = baseline = self._on_driver(resets.baseline_of, pooled)
        self.backend_pid = baseline.reported_pid
        # For the bus's statements. psycopg2 goes on in the encoding with which it connected.
        self._encoding = "UTF8" if self.dialect.driver == "psycopg" else baseline.encoding
        if getattr(pooled.dbapi_connection, "autocommit", False):
            self.execution_options(isolation_level="READ COMMITTED")
        super().start()

    @property
    def _is_pooled(self) -> bool:
        return self._baseline is not None and self._baseline.is_pooled

    # Statements

    def _queue(self, *statements: str) -> None:
        if driver := own_driver(self):
            driver.queue_plain(statements)
        else:
            self.unsent += statements

    def queue_as_text(self, sql: str, values: Sequence[object]) -> None:
        """An application's driver sends several statements in one round trip only if they have no parameters."""
        literals = ["NULL" if value is None else quoted_text(str(value)) for value in values]
        self.unsent.append(_PARAMETER.sub(lambda number: literals[int(number[1]) - 1], sql))

    def _run(self, *statements: str) -> Any:
        unsent, self.unsent = self.unsent, []
        return self._on_driver(plainly, self, [*unsent, *statements])

    def _row(self, query: str) -> Any:
        self.send_unsent()
        cursor = self._on_driver(self.connection.cursor)
        self._on_driver(cursor.execute, query)
        return cursor.fetchone()

    def send_unsent(self) -> None:
        if self.unsent:
            self._run()

    def _begin(self, begin: Callable[[], None]) -> None:
        if not self._is_open:
            self._is_open = self._needs_reset = True
            if self._is_pooled and (schema := self.info.get(connections.DEFAULT_SCHEMA)):
                self._queue(f"SET LOCAL search_path TO {quoted_name(schema)}")
            if again := self._lasting.begin():
                self._queue(*again)
            self.send_unsent()
        begin()

    def _before(self, effects: Effects) -> None:
        self._is_open = self._needs_reset = True
        self._may_be_read_only |= effects.read_only
        self._must_close |= effects.temporary and self._baseline is not None and self._baseline.has_temporary
        self._has_queried |= not effects.only_sets
        if self.spans_commits:
            self._lasting.before(effects.settings)
        self.send_unsent()

    def _after(self, effects: Effects) -> None:
        """Other workers find a frozen process's transactions by application_name. If that was changed, add a tag."""
        if self._has_queried and not self._is_tagged and (tag := connections.tag_if_renamed(self.driver)):
            self._run(terminating.tagging(tag))
            self._is_tagged = not self.in_nested_transaction() and not self._has_savepoint  # or a rollback may undo it

    # The bus's own statements

    @contextmanager
    def _with_our_settings(self, *, before_commit: bool) -> Iterator[None]:
        if self._leave:
            yield
            return
        self._enter()
        try:
            yield
        except BaseException:
            if self._leave and not self.invalidated:
                with suppress(exc.SQLAlchemyError):  # after a failure, the rollback restores the handler's settings
                    self._run(self._leave)
            raise
        else:
            if self._leave:
                self._queue(self._leave)
            if not before_commit:  # a cursor that the handler already has open would not send it first
                self.send_unsent()
                if driver := own_driver(self):
                    self._on_driver(driver.send_queued)
        finally:
            self._leave = None

    def _enter(self) -> None:
        self.require_unlost()
        if not self.in_transaction():
            self.begin()
        self._is_open = self._needs_reset = self._has_queried = True
        home = self._home()
        if not self._must_close and not connections.needs_utf8(self.driver):
            enter, self._leave = home.for_handlers
            self._queue(enter)
            return
        encoding = {"client_encoding": quoted_text(self._encoding)} if self._encoding else {}
        enter, leave = scope_of({"session_authorization": "NULL", **home.handlers_settings, **encoding})
        self._run(enter)
        self._leave = leave

    def make_writable(self, end_savepoints: Callable[[], None]) -> None:
        if self.spans_commits and self._is_pooled:
            self.remember_settings()
        by_default = self._baseline is not None and self._baseline.is_read_only
        by_option = getattr(self.driver, "read_only", None) or getattr(self.driver, "readonly", None)
        if not (self._may_be_read_only or by_option or by_default):
            return
        end_savepoints()
        is_read_only, has_written = self._row(_IS_READ_ONLY)
        if not is_read_only or (by_default and not by_option and not self._database.takes_writes()):
            return
        if not has_written:
            self._has_savepoint = self._is_tagged = False
            self._run("COMMIT", "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE")
        elif self._has_savepoint:  # the end of a savepoint also ends what was chosen after it
            self.on_commit()
        else:
            raise BusError("The handler wrote, and then made its transaction read-only, so it cannot be marked done.")

    def remember_settings(self) -> None:
        """What a job has SET must outlive the rollback of a resumed job, and a pooler's change of server."""
        if self._is_open and not self.invalidated:
            self._lasting.remember()

    def _read_settings(self, names: Sequence[str]) -> dict[str, str]:
        values = self._row("SELECT " + ", ".join(f"current_setting({quoted_text(name)}, true)" for name in names))
        return {name: value or "" for name, value in zip(names, values, strict=True)}

    # Ending

    def _end(self, *, commit: bool) -> None:
        self.tell_listeners(commit=commit)
        if self._is_open and not self.invalidated:
            self._finish("COMMIT" if commit else "ROLLBACK")
        self._is_open = False

    def _finish(self, command: str) -> None:
        """Behind a pooler, only what goes in the same round trip is sure to reach the same server."""
        if command == "ROLLBACK":
            self.unsent = []
            if driver := own_driver(self):
                driver.drop_queued()
        is_last = self._is_over or (command == "COMMIT" and not self.spans_commits)
        reset = self._reset() if is_last or self._is_pooled else ()
        if self.dialect.driver == "psycopg2":  # it goes on believing in a transaction until it has ended one itself
            self._run(command, *reset, "BEGIN")
            self._on_driver(self.driver.commit)
        else:
            self._run_ending(command, reset)
        self._is_open = self._has_queried = self._is_tagged = False
        self._needs_reset = not reset
        if command == "COMMIT" and not reset:
            self._lasting.committed()

    def _run_ending(self, command: str, reset: Sequence[str]) -> None:
        try:
            self._run(command, *reset)
        except exc.DBAPIError:
            if self.invalidated or not getattr(self.driver, "failed_after_commit", False):
                raise
            self._must_close = True  # the work is committed, and only the reset has failed

    def _reset(self) -> tuple[str, ...]:
        if self._baseline is None:
            return ()
        return (
            (*self._baseline.reset, *resets.THOROUGH) if self._must_close and self._is_pooled else self._baseline.reset
        )

    def _clean(self) -> None:
        if self._is_open or self._needs_reset:
            self._finish("ROLLBACK")

    def _restore(self) -> None:
        super()._restore()
        connections.note_use(self.connection)

    # Trouble

    def _explain(self, error: BaseException) -> None:
        """When the server hangs up, psycopg2 leaves its reason out of the error."""
        is_psycopg2s = self.dialect.driver == "psycopg2" and isinstance(error, self.dialect.loaded_dbapi.Error)
        if is_psycopg2s and self.driver and self.driver.closed and (whole := self.driver.info.error_message):
            error.args = (whole,)

    def _note(self, error: Exception) -> None:
        code = errors.sqlstate(error)
        if self.invalidated and not self.lost:
            self.trouble, self.lost = error, brief(error)
        elif self.lost == brief(error) or (not self.lost and code in (errors.READ_ONLY, errors.DISK_FULL)):
            self.trouble = error

    def was_outage(self) -> bool:
        if self.trouble is None or errors.is_handlers_own(self.trouble):
            return False
        if self._was_cut or errors.sqlstate(self.trouble) == errors.DISK_FULL:
            return True
        life = self._baseline.server_life if self._baseline else None
        if self._database.was_unreachable(self._since) or not self._database.takes_writes(life):
            self._must_close = True  # it may lead to a server that has been demoted
            return True
        return False

    def cancel_statement(self) -> None:
        with suppress(Exception):
            self.driver.cancel()

    def cut(self) -> None:
        if not self.closed:
            self._was_cut = True
            connections.cut(self.driver)
