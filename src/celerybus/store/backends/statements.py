"""Statements of the hot path, which go to PostgreSQL's driver without passing through SQLAlchemy each time."""

from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

from sqlalchemy import Connection, Dialect, Integer, Table, bindparam, case, cast, func, literal_column, select, text

from celerybus.store.backends.errors import Shortfall
from celerybus.store.backends.later import Later
from celerybus.store.backends.registry import spelling_for
from celerybus.store.backends.spelling import CLOCK_OFFSET, Spelling, clock
from celerybus.store.sqlalchemy_internals import raise_as_sqlalchemy


class Statement:
    """Compiled once. That halves the time of a short statement, and fetches rows faster.

    On PostgreSQL its rows are as the driver gives them, so it suits columns that need no conversion.
    """

    def __init__(self, statement: Any, *, setting: Sequence[str] | None = None, has_secrets: bool = False) -> None:
        """`statement` may be a function that makes it from a `Spelling`.

        `setting` names the columns that an INSERT or UPDATE is given values for when it runs.
        If it `has_secrets`, its values are never written into its text, which a server may log.
        """
        make = statement if callable(statement) else lambda _: statement
        self._spelt_for = cache(lambda dialect: make(spelling_for(dialect)))
        self._setting, self._has_secrets = setting, has_secrets
        self._compiled: dict[type, _Compiled] = {}
        self._make_row: Callable[[Any], Any] | None = None

    def rows(self, connection: Connection, **parameters: object) -> Sequence[Any]:
        if connection.dialect.name != "postgresql":
            return connection.execute(self._spelt_for(connection.dialect.name), parameters).all()
        if driver := own_driver(connection):
            return self._rows_in(driver, self._guarded(connection, self.run_on, driver, parameters))
        cursor = self._through_a_cursor(connection, parameters)
        self._make_row = self._make_row or _row_maker([column[0] for column in cursor.description])
        return list(map(self._make_row, cursor.fetchall()))

    def _rows_in(self, driver: Any, result: Any) -> Sequence[Any]:
        self._make_row = self._make_row or _row_maker([result.fname(n).decode() for n in range(result.nfields)])
        rows: list[Any] = driver.rows_of(result, self._make_row)
        return rows

    def rows_later(self, connection: Connection, **parameters: object) -> Sequence[Any]:
        """On our own driver it travels with the next statement or the COMMIT, unless its rows are read before."""
        if not (driver := own_driver(connection)):
            return self.rows(connection, **parameters)
        answers: list[Sequence[Any]] = []

        def fetch() -> Sequence[Any]:
            if not answers:
                self._guarded(connection, driver.send_queued)
            return answers[0]

        self._guarded(
            connection, self.queue_on, driver, parameters, lambda got: answers.append(self._rows_in(driver, got))
        )
        return Later(fetch)

    def scalar(self, connection: Connection, **parameters: object) -> Any:
        rows = self.rows(connection, **parameters)
        return rows[0][0] if rows else None

    def count(self, connection: Connection, **parameters: object) -> int:
        """Run it, and return how many rows it changed."""
        if connection.dialect.name != "postgresql":
            return connection.execute(
                self._spelt_for(connection.dialect.name), parameters, execution_options=_KEEP_COUNT
            ).rowcount
        if driver := own_driver(connection):
            return int(self._guarded(connection, self.run_on, driver, parameters).command_tuples or 0)
        return int(self._through_a_cursor(connection, parameters).rowcount)

    def send(self, connection: Connection, **parameters: object) -> None:
        """Where nobody needs its result. If the connection has a way, it travels with the next statement or COMMIT."""
        if connection.dialect.name != "postgresql" or not self._queue(connection, self._numbered, parameters):
            self.count(connection, **parameters)

    def require(self, connection: Connection, rows: int, **parameters: object) -> None:
        """Send an UPDATE or DELETE that must change exactly so many rows, or else the transaction does not commit.

        The error, which `is_shortfall` knows, comes from this call or from whatever sends the statement.
        """
        can_queue = connection.dialect.name == "postgresql"
        if can_queue and self._queue(connection, self._requiring, {**parameters, _REQUIRED: rows}):
            return
        if self.count(connection, **parameters) != rows:
            raise Shortfall

    def _queue(self, connection: Connection, compiled: "_Compiled", parameters: dict[str, object]) -> bool:
        if driver := own_driver(connection):
            guarded(connection, compiled.sql, driver.queue, compiled.encoded, compiled.values(parameters))
        elif not self._has_secrets and (
            queue_as_text := getattr(connection, "queue_as_text", None)
        ):  # a handler's connection
            guarded(connection, compiled.sql, queue_as_text, compiled.sql, compiled.values(parameters))
        else:
            return False
        return True

    def send_between(self, connection: Connection, before: str, after: str, /, **parameters: object) -> None:
        """With two statements that have no parameters, in one round trip where the driver has a way."""
        dialect, driver = connection.dialect, connection.connection.driver_connection
        compiled = self._for(dialect)
        values = compiled.values(parameters)
        steps = [(before, None), (compiled.sql, values), (after, None)]
        if dialect.driver == "psycopg2":
            before, after = before.replace("%", "%%"), after.replace("%", "%%")
            on_cursor(connection, f"{before}; {compiled.sql}; {after}", values)
        elif dialect.driver != "psycopg":
            for sql, given in steps:
                on_cursor(connection, sql, given)
        elif own := own_driver(connection):
            guarded(connection, before, own.queue, before.encode())
            self.send(connection, **parameters)
            run_plain(connection, [after])
        elif dialect.is_async:
            adapted: Any = connection.connection.dbapi_connection
            guarded(connection, compiled.sql, adapted.run_async, partial(_in_async_pipeline, steps=steps))
        else:
            guarded(connection, compiled.sql, _in_pipeline, driver, steps)

    def queue_on(
        self, driver: Any, parameters: dict[str, object], on_rows: Callable[[Any], None] | None = None
    ) -> None:
        compiled = self._numbered
        driver.queue(compiled.encoded, compiled.values(parameters), on_rows)

    def run_on(self, driver: Any, parameters: dict[str, object]) -> Any:
        self.queue_on(driver, parameters)
        return driver.exchange()

    @cached_property
    def _numbered(self) -> "_Compiled":
        return _Compiled(self._spelt_for("postgresql"), _libpq_dialect(), self._setting)

    @cached_property
    def _requiring(self) -> "_Compiled":
        """Plain SQL cannot raise an error, but a cast that fails does, and then the server skips the COMMIT."""
        changed = self._spelt_for("postgresql").returning(literal_column("1")).cte("changed")
        is_right = func.count() == bindparam(_REQUIRED, type_=Integer)
        verdict = case((is_right, literal_column("'0'")), else_=literal_column(f"'{Shortfall.MARK}'"))
        return _Compiled(select(cast(verdict, Integer)).select_from(changed), _libpq_dialect(), None)

    def _guarded(self, connection: Connection, action: Callable[..., Any], *args: object) -> Any:
        return guarded(connection, self._numbered.sql, action, *args)

    def _for(self, dialect: Dialect) -> "_Compiled":
        if type(dialect) not in self._compiled:
            self._compiled[type(dialect)] = _Compiled(self._spelt_for(dialect.name), dialect, self._setting)
        return self._compiled[type(dialect)]

    def _through_a_cursor(self, connection: Connection, parameters: dict[str, object]) -> Any:
        compiled = self._for(connection.dialect)
        return on_cursor(connection, compiled.sql, compiled.values(parameters))


_KEEP_COUNT = {"preserve_rowcount": True}
_REQUIRED = "rows_required"


def spelt(template: str) -> Statement:
    """SQL with pieces such as `{now}` and `{entries(:keys)}`, which `Spelling.fill` spells for each database."""

    def make(spelling: Spelling) -> Any:
        statement = text(spelling.fill(template))
        return statement.bindparams(CLOCK_OFFSET) if "{now}" in template else statement

    return Statement(make)


def upserting(table: Table, finish: Callable[[Any], Any], setting: Iterable[str]) -> Statement:
    """An INSERT with an ON CONFLICT, which `finish` adds."""
    columns = [name for name in setting if name in table.c]
    return Statement(lambda spelling: finish(spelling.upsert(table)), setting=columns, has_secrets=True)


class _Compiled:
    def __init__(self, statement: Any, dialect: Dialect, setting: Sequence[str] | None) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=list(setting or ()))
        self.sql = str(compiled)
        self.encoded = self.sql.encode()
        self._order = compiled.positiontup if compiled.positional else None
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        self._fixed = {name: bind.value for name, bind in binds.items() if not bind.required}
        converters = {name: bind.type.dialect_impl(dialect).bind_processor(dialect) for name, bind in binds.items()}
        self._converters: dict[str, Callable[[Any], Any]] = {name: each for name, each in converters.items() if each}

    def values(self, given: dict[str, object]) -> Any:
        values = {**self._fixed, **given, "clock_offset": clock.offset}
        for name, convert in self._converters.items():
            values[name] = convert(values[name])
        return values if self._order is None else [*map(values.__getitem__, self._order)]


@cache
def _libpq_dialect() -> Dialect:
    from sqlalchemy.dialects import postgresql

    dialect: Dialect = postgresql.psycopg.dialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    return dialect


def _row_maker(names: list[str]) -> Callable[[Any], Any]:
    return partial(tuple.__new__, namedtuple("Row", names, rename=True))


def own_driver(connection: Connection) -> Any:
    """The bus's own driver, if the connection is on it. No isinstance: a bus on SQLite need not import psycopg."""
    driver: Any = connection.connection.dbapi_connection
    return driver if hasattr(type(driver), "exchange") else None


def guarded(connection: Connection, sql: str, action: Callable[..., Any], *args: object) -> Any:
    """Act on the connection's driver. Errors, and a lost connection, are dealt with as SQLAlchemy always does."""
    if not connection.in_transaction():
        connection.begin()
    try:
        return action(*args)
    except BaseException as error:
        raise_as_sqlalchemy(connection, error, sql)


def on_cursor(connection: Connection, sql: str, parameters: Any = None) -> Any:
    """For an application's driver, or an async one. Returns the cursor."""
    if send_unsent := getattr(connection, "send_unsent", None):  # a handler's connection
        send_unsent()
    return guarded(connection, sql, _execute, connection.dialect, connection.connection, sql, parameters)


def _execute(dialect: Dialect, pooled: Any, sql: str, parameters: Any = None) -> Any:
    cursor = pooled.cursor()
    if dialect.driver != "psycopg" or dialect.is_async:
        cursor.execute(sql, parameters)
    elif parameters is None:
        cursor.execute(sql, prepare=False)
    else:
        cursor.execute(sql, parameters, binary=True)
    return cursor


def run_plain(connection: Connection, statements: Sequence[str]) -> None:
    """PostgreSQL statements that have no parameters, in one round trip where the driver has a way."""
    guarded(connection, statements[0], plainly, connection, statements)


def plainly(connection: Connection, statements: Sequence[str]) -> None:
    """As `run_plain`, but it raises the driver's own errors."""
    if driver := own_driver(connection):
        driver.queue_plain(statements)
        driver.exchange()
    else:
        for sql in ["; ".join(statements)] if connection.dialect.driver.startswith("psycopg") else statements:
            _execute(connection.dialect, connection.connection, sql)


def _in_pipeline(driver: Any, steps: Sequence[tuple[str, Any]]) -> None:
    with driver.pipeline():
        for sql, values in steps:
            driver.execute(sql, values)


async def _in_async_pipeline(driver: Any, steps: Sequence[tuple[str, Any]]) -> None:
    async with driver.pipeline():
        for sql, values in steps:
            await driver.execute(sql, values)


def is_idle(driver: Any) -> bool:
    """Whether a connection of psycopg, psycopg2 or asyncpg is outside any transaction. Others are taken to be."""
    if hasattr(driver, "pgconn"):
        return not driver.pgconn.transaction_status
    if hasattr(driver, "is_in_transaction"):
        return not driver.is_in_transaction()
    return not getattr(getattr(driver, "info", None), "transaction_status", 0)
