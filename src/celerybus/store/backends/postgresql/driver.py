"""The bus's own connection to PostgreSQL. It sends statements together, and gives up on a silent server."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any, Self, cast

import psycopg
from psycopg._preparing import Prepare
from psycopg.abc import PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.generators import execute, fetch_many, send
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

TRUSTED_FOR = 1.0  # seconds after its last answer
_NO_SUCH_STATEMENT = "26000"

_numbers = count()


class Unanswered(psycopg.OperationalError, TimeoutError):
    pass


class _Cursor(psycopg.Cursor[Any]):
    def execute(self, query: Any, params: Any = None, **how: Any) -> Self:
        driver = cast(Driver, self.connection)
        is_plain = params and not how and not self.closed and not driver._pipeline
        if driver._queued:  # since this cursor was made
            driver.exchange()
        if is_plain and driver.must_begin and self._with_begin(driver, query, params):
            return self
        super().execute(query, params, **how)
        if self.statusmessage in ("DEALLOCATE ALL", "DISCARD ALL"):
            driver.forget_statements()
        return self

    def _with_begin(self, driver: "Driver", query: Any, params: Any) -> bool:
        """Once psycopg has prepared a handler's first statement, the BEGIN can go with it."""
        self._reset()
        self._tx, self._last_query = Transformer(self), None
        converted = self._convert_query(query, params)
        prepared, name = self._get_prepared(converted)
        if prepared is Prepare.YES:
            driver.begin()
            self._set_results([driver.exchange(partial(self._send_query_prepared, name, converted))])
        return prepared is Prepare.YES


class Driver(psycopg.Connection[Any]):
    """What is queued goes out in libpq's pipeline mode, in one round trip, with the next statement or the COMMIT.

    That passes psycopg's cursors by, which cost more than a short statement does.
    """

    patience: float | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cursor_factory = _Cursor
        self._queued: list[tuple[bytes, Any]] = []
        self._names: dict[bytes, bytes] = {}  # of the statements that are prepared
        self._answered_at = time.monotonic()

    @cached_property
    def _adapter(self) -> Any:
        return Transformer(self)

    @property
    def _has_begun(self) -> bool:
        return bool(self._queued) or self.pgconn.transaction_status != TransactionStatus.IDLE

    @property
    def must_begin(self) -> bool:
        return not self.autocommit and not self._has_begun

    @property
    def may_be_gone(self) -> bool:
        try:
            self.pgconn.consume_input()  # which never waits: a server's last words,
            self.pgconn.consume_input()  # and then the end of its stream
        except psycopg.OperationalError:
            return True
        return time.monotonic() - self._answered_at > TRUSTED_FOR

    def begin(self, command: bytes | None = None) -> None:
        self._queued.append((command or self._get_tx_start_command(), None))

    def queue(self, sql: bytes, values: Sequence[object] = ()) -> None:
        """An error in it is raised by whatever sends it."""
        dumped = self._adapter.dump_sequence(values, [PyFormat.TEXT] * len(values)) if values else None
        if self.must_begin:
            self.begin()
        self._queued.append((sql, dumped))

    def exchange(self, send_last: Callable[[], None] | None = None) -> PGresult:
        """Send what is queued, and return the result of the last statement."""
        queued, self._queued = self._queued, []
        try:
            if len(queued) == 1 and not send_last and (name := self._names.get(queued[0][0])):
                self.pgconn.send_query_prepared(name, queued[0][1], None, Format.BINARY)
                results: list[PGresult] = self.wait(execute(self.pgconn))
            else:
                results = self.wait(self._converse(queued, send_last))
        except BaseException:
            self.pgconn.finish()  # with answers unread, it is of no more use
            raise
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result, encoding=self.info.encoding)
                if error.sqlstate == _NO_SUCH_STATEMENT:
                    self.forget_statements()
                raise error
        self._answered_at = time.monotonic()
        return results[-1]

    def _converse(self, queued: list[tuple[bytes, Any]], send_last: Callable[[], None] | None) -> PQGen[list[PGresult]]:
        pgconn = self.pgconn
        pgconn.enter_pipeline_mode()
        expected: list[bytes | None] = []  # for each answer, the statement that it prepares
        fresh: dict[bytes, bytes] = {}
        for sql, values in queued:
            if self.prepare_threshold is None:
                pgconn.send_query_params(sql, values, result_format=Format.BINARY)
            else:
                if not (name := self._names.get(sql) or fresh.get(sql)):
                    name = fresh[sql] = b"celerybus_%d" % next(_numbers)
                    pgconn.send_prepare(name, sql)
                    expected.append(sql)
                pgconn.send_query_prepared(name, values, result_format=Format.BINARY)
            expected.append(None)
        if send_last:
            send_last()
            expected.append(None)
        pgconn.pipeline_sync()
        yield from send(pgconn)

        results: list[PGresult] = []
        try:
            for prepared in expected:
                results += yield from fetch_many(pgconn)
                if prepared and results and results[-1].status == ExecStatus.COMMAND_OK:
                    self._names[prepared] = fresh[prepared]
            yield from fetch_many(pgconn)  # the end of the pipeline
            pgconn.exit_pipeline_mode()
        except psycopg.OperationalError:
            if not any(result.status == ExecStatus.FATAL_ERROR for result in results):
                raise
            pgconn.finish()  # the server has hung up, and the results hold its reason
        return results

    def forget_statements(self) -> None:
        self._names.clear()

    def rows_of(self, result: PGresult, make_row: Callable[[Any], Any]) -> list[Any]:
        self._adapter.set_pgresult(result)
        try:
            rows: list[Any] = self._adapter.load_rows(0, result.ntuples, make_row)
        finally:
            self._adapter.set_pgresult(None)
        return rows

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        if self._queued:
            self.exchange()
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
        if self._has_begun:
            super().rollback()

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.patience if timeout is None else timeout)
        except psycopg.errors._WaitTimeout:
            if timeout is not None:
                raise
            self.pgconn.finish()
            raise Unanswered(f"The database did not answer within {self.patience:g} s.") from None

    def _deallocate(self, name: bytes | None) -> Any:
        if name is None:  # psycopg drops all prepared statements after a rollback
            self.forget_statements()
        return super()._deallocate(name)
