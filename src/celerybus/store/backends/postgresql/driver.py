"""The bus's own connection to PostgreSQL. It sends statements together, and gives up on a silent server."""

import time
from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import count
from typing import Any, NamedTuple

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from celerybus.store.backends.postgresql import libpq

TRUSTED_FOR = 1.0  # seconds after its last answer
_PREPARE_AFTER = 5  # uses, for a statement that may never come again
_MOST_STATEMENTS = 500
_OUTDATED = ("26000", "0A000")  # a prepared statement is gone, or its table has other columns now
_FAILED, _IDLE, _AS_TEXT = ExecStatus.FATAL_ERROR, TransactionStatus.IDLE, PyFormat.TEXT

_numbers = count()


class Command(NamedTuple):
    sql: bytes
    values: Sequence[Any] | None = None
    types: tuple[int, ...] | None = None
    formats: Sequence[Format] | None = None
    result_format: Format = Format.BINARY
    recurs: bool = True  # so it is prepared at its first use
    on_rows: Callable[[PGresult], None] | None = None


@lru_cache(maxsize=256)
def plain(sql: str) -> Command:
    """Most statements without parameters come again with every delivery."""
    return Command(sql.encode())


@cache
def _begin(level: psycopg.IsolationLevel | None, read_only: bool | None, deferrable: bool | None) -> Command:
    isolation = f" ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else ""
    access = {None: "", True: " READ ONLY", False: " READ WRITE"}[read_only]
    deferring = {None: "", True: " DEFERRABLE", False: " NOT DEFERRABLE"}[deferrable]
    return Command(f"BEGIN{isolation}{access}{deferring}".encode())


class Driver(psycopg.Connection[Any]):
    """What is queued goes out in libpq's pipeline mode, in one round trip, with the next statement or the COMMIT.

    It prepares statements itself. If psycopg did too, it would now and then deallocate ours without telling.
    """

    patience: float | None = None
    failed_after_commit = False  # of the statements that were last sent together and failed
    prepares = False  # not behind a pooler, where the next transaction may be on another server

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._queued: list[Command] = []
        self._statement_names: dict[object, bytes] = {}
        self._preparing: dict[object, tuple[bytes, int]] = {}  # each one's name, and which result will tell
        self._uses: Counter[object] = Counter()
        self._must_deallocate = False
        self._answered_at = time.monotonic()
        # Without a connection it reads UTF-8, in which the bus's statements run, and gives times in UTC.
        self._loader: Any = Transformer()

    @cached_property
    def _dumper(self) -> Any:
        return Transformer(self)

    @property
    def _has_begun(self) -> bool:
        return bool(self._queued) or self.pgconn.transaction_status != _IDLE

    @property
    def may_be_gone(self) -> bool:
        try:
            # Neither call waits. A server that has hung up sent an error first, so only the second sees the end.
            self.pgconn.consume_input()
            self.pgconn.consume_input()
        except psycopg.OperationalError:
            return True
        return time.monotonic() - self._answered_at > TRUSTED_FOR

    def ping(self) -> None:
        self._run([Command(b"")])

    def begin(self, command: bytes | None = None) -> None:
        self._queued.append(
            Command(command) if command else _begin(self.isolation_level, self.read_only, self.deferrable)
        )

    def queue(
        self, sql: bytes, values: Sequence[object] = (), on_rows: Callable[[PGresult], None] | None = None
    ) -> None:
        """An error in it is raised by whatever sends it."""
        dumped = self._dumper.dump_sequence(values, [_AS_TEXT] * len(values)) if values else None
        self.queue_commands(Command(sql, dumped, on_rows=on_rows))

    def queue_plain(self, statements: Sequence[str]) -> None:
        self.queue_commands(*map(plain, statements))

    def queue_commands(self, *commands: Command) -> None:
        if not self._queued and not self.autocommit and not self._has_begun:
            self.begin()
        self._queued += commands

    def send_queued(self) -> list[PGresult]:
        queued, self._queued = self._queued, []
        if queued and self._must_deallocate and self.pgconn.transaction_status == _IDLE:
            self._run([Command(b"DEALLOCATE ALL")])
            self._statement_names.clear()
            self._must_deallocate = False
        return self._run(queued) if queued else []

    def exchange(self) -> PGresult:
        """Send what is queued, and return the result of the last statement."""
        return self.send_queued()[-1]

    async def aexchange(self) -> PGresult:
        """As `exchange`, for statements so small that sending them never waits."""
        queued, self._queued = self._queued, []
        results: list[PGresult] = []
        try:
            self._send(queued)
            await libpq.answer_begins(self.pgconn, self.patience)
            libpq.round_trip(self.pgconn, self.patience, results)
        except BaseException as error:
            self._abandon(error, results)
            raise
        return self._checked(queued, results)[-1]

    def _run(self, commands: list[Command]) -> list[PGresult]:
        results: list[PGresult] = []
        try:
            self._send(commands)
            libpq.round_trip(self.pgconn, self.patience, results)
        except BaseException as error:
            self._abandon(error, results)
            raise
        return self._checked(commands, results)

    def _send(self, commands: list[Command]) -> None:
        pgconn, names, preparing = self.pgconn, self._statement_names, self._preparing
        preparing.clear()
        if len(commands) > 1 or (commands[0].sql, commands[0].types) not in names:
            pgconn.enter_pipeline_mode()
        for sent, (sql, values, types, formats, result_format, recurs, _) in enumerate(commands):
            key = (sql, types)
            name = names.get(key) or (key in preparing and preparing[key][0])
            if not name and self.prepares and (recurs or self._is_frequent(key)):
                name = b"celerybus_%d" % next(_numbers)
                preparing[key] = (name, sent + len(preparing))
                pgconn.send_prepare(name, sql, types)
                self._must_deallocate |= len(names) > _MOST_STATEMENTS
            if name:
                pgconn.send_query_prepared(name, values, formats, result_format)
            else:
                pgconn.send_query_params(sql, values, types, formats, result_format)
        if pgconn.pipeline_status:
            pgconn.pipeline_sync()

    def _abandon(self, error: BaseException, results: list[PGresult]) -> None:
        """With answers unread, the connection is of no more use."""
        # After Ctrl-C or a time limit the statement would keep its locks. A cancelled task's is left to finish.
        if not isinstance(error, psycopg.Error | CancelledError):
            with suppress(psycopg.Error):
                self.cancel_safe(timeout=1)
        self.pgconn.finish()
        if isinstance(error, psycopg.OperationalError):
            self._raise_failure(results)  # a server that hangs up gives its reason first

    def _checked(self, commands: list[Command], results: list[PGresult]) -> list[PGresult]:
        """One result for each command, if none has failed."""
        for key, (name, at) in reversed(self._preparing.items()):
            if results[at].status == ExecStatus.COMMAND_OK:
                self._statement_names[key] = name
                del results[at]
        for command, result in zip(commands, results, strict=False):
            if command.on_rows and result.status == ExecStatus.TUPLES_OK:
                command.on_rows(result)
        self._raise_failure(results)
        self._answered_at = time.monotonic()
        return results

    def _raise_failure(self, results: list[PGresult]) -> None:
        for result in results:
            if result.status == _FAILED:
                self.failed_after_commit = any(each.command_status == b"COMMIT" for each in results)
                failure = libpq.error_in(result, "utf-8" if self.closed else self.info.encoding)
                if failure.sqlstate in _OUTDATED:
                    self.forget_statements()
                raise failure

    def _is_frequent(self, key: object) -> bool:
        if len(self._uses) > _MOST_STATEMENTS:
            self._uses.clear()
        self._uses[key] += 1
        return self._uses[key] > _PREPARE_AFTER and not self._must_deallocate

    def forget_statements(self) -> None:
        """The server drops them before the next transaction, since a failed one would refuse to."""
        self._must_deallocate |= bool(self._statement_names)
        self._statement_names.clear()
        self._uses.clear()

    def rows_of(self, result: PGresult, make_row: Callable[[Any], Any]) -> list[Any]:
        self._loader.set_pgresult(result)
        try:
            rows: list[Any] = self._loader.load_rows(0, result.ntuples, make_row)
        finally:
            self._loader.set_pgresult(None)
        return rows

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        self.send_queued()
        return super().cursor(*args, **kwargs)

    def commit(self) -> None:
        if self._has_begun:
            self.queue(b"COMMIT")
            try:
                self.exchange()
            except psycopg.Error:
                if not self.closed:
                    self.rollback()  # callers take it that a failed COMMIT has ended the transaction
                raise

    def drop_queued(self) -> None:
        self._queued = []

    def rollback(self) -> None:
        self.drop_queued()
        if not self._has_begun:
            return
        if self.patience is not None:
            self._run([Command(b"ROLLBACK", recurs=False)])
        else:
            super().rollback()
