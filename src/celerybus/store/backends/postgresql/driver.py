"""The bus's own connection to PostgreSQL. It sends statements together, and gives up on a silent server."""

import time
from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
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
        self._uses: Counter[object] = Counter()
        self._must_deallocate = False
        self._answered_at = time.monotonic()

    @cached_property
    def _dumper(self) -> Any:
        return Transformer(self)

    @cached_property
    def _loader(self) -> Any:
        """Without a connection it reads UTF-8, and gives times in UTC, which is quicker than in the session's zone."""
        return Transformer(None if self.info.encoding == "utf-8" else self)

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
        self._queued.append(Command(command or self._begin_as_configured()))

    def _begin_as_configured(self) -> bytes:
        level = f" ISOLATION LEVEL {self.isolation_level.name.replace('_', ' ')}" if self.isolation_level else ""
        access = {None: "", True: " READ ONLY", False: " READ WRITE"}[self.read_only]
        deferring = {None: "", True: " DEFERRABLE", False: " NOT DEFERRABLE"}[self.deferrable]
        return f"BEGIN{level}{access}{deferring}".encode()

    def queue(
        self, sql: bytes, values: Sequence[object] = (), on_rows: Callable[[PGresult], None] | None = None
    ) -> None:
        """An error in it is raised by whatever sends it."""
        dumped = self._dumper.dump_sequence(values, [_AS_TEXT] * len(values)) if values else None
        self.queue_commands(Command(sql, dumped, on_rows=on_rows))

    def queue_plain(self, statements: Sequence[str]) -> None:
        self.queue_commands(*map(plain, statements))

    def queue_commands(self, *commands: Command) -> None:
        if not self._has_begun and not self.autocommit:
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
        with self._under_way(queued) as results:
            await libpq.answer_begins(self.pgconn, self.patience)
        return results[-1]

    def _run(self, commands: list[Command]) -> list[PGresult]:
        with self._under_way(commands) as results:
            return results

    @contextmanager
    def _under_way(self, commands: list[Command]) -> Iterator[list[PGresult]]:
        """Entering sends the commands. Leaving waits for their results, and fills the list with them."""
        pgconn = self.pgconn
        results: list[PGresult] = []
        fresh: dict[object, tuple[bytes, int]] = {}  # what is being prepared: its name, and which result will tell
        try:
            sql, values, types, formats, result_format, _, _ = commands[0]
            if len(commands) == 1 and (name := self._statement_names.get((sql, types))):
                pgconn.send_query_prepared(name, values, formats, result_format)
            else:
                pgconn.enter_pipeline_mode()
                for sent, command in enumerate(commands):
                    self._send(command, sent, fresh)
                pgconn.pipeline_sync()
            yield results
            libpq.round_trip(pgconn, self.patience, results)
            pgconn.exit_pipeline_mode()
        except BaseException as error:
            # After Ctrl-C or a time limit the statement would keep its locks. A cancelled task's is left to finish.
            if not isinstance(error, psycopg.Error | CancelledError):
                with suppress(psycopg.Error):
                    self.cancel_safe(timeout=1)
            pgconn.finish()  # with answers unread, it is of no more use
            if not isinstance(error, psycopg.OperationalError) or all(each.status != _FAILED for each in results):
                raise
            fresh.clear()  # the server has hung up, and the results hold its reason
        for key, (name, at) in reversed(fresh.items()):
            if results[at].status == ExecStatus.COMMAND_OK:
                self._statement_names[key] = name
                del results[at]
        for command, result in zip(commands, results, strict=False):
            if command.on_rows and result.status == ExecStatus.TUPLES_OK:
                command.on_rows(result)
        for result in results:
            if result.status == _FAILED:
                self.failed_after_commit = any(each.command_status == b"COMMIT" for each in results)
                failure = libpq.error_in(result, "utf-8" if self.closed else self.info.encoding)
                if failure.sqlstate in _OUTDATED:
                    self.forget_statements()
                raise failure
        self._answered_at = time.monotonic()

    def _send(self, command: Command, sent: int, fresh: dict[object, tuple[bytes, int]]) -> None:
        sql, values, types, formats, result_format, recurs, _ = command
        key = (sql, types)
        name = self._statement_names.get(key) or (key in fresh and fresh[key][0])
        if not name and self.prepares and (recurs or self._is_frequent(key)):
            name = b"celerybus_%d" % next(_numbers)
            fresh[key] = (name, sent + len(fresh))
            self.pgconn.send_prepare(name, sql, types)
            self._must_deallocate |= len(self._statement_names) > _MOST_STATEMENTS
        if name:
            self.pgconn.send_query_prepared(name, values, formats, result_format)
        else:
            self.pgconn.send_query_params(sql, values, types, formats, result_format)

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
        if self._has_begun and self.patience is not None:
            self._run([Command(b"ROLLBACK", recurs=False)])
        elif self._has_begun:
            super().rollback()
