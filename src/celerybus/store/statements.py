"""Statements of the hot path, which go to PostgreSQL's driver without passing through SQLAlchemy each time."""

from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Dialect, Table, text
from sqlalchemy.dialects import postgresql

from celerybus.store.sql import CLOCK_OFFSET, NOW, clock, upsert_for

if TYPE_CHECKING:
    from celerybus.store.driver import Driver


class Statement:
    """Compiled once. That halves the time of a short statement, and fetches rows faster.

    On PostgreSQL its rows are as the driver gives them, so it suits columns that need no conversion.
    """

    def __init__(self, statement: Any, *, on_sqlite: Any = None, setting: Sequence[str] | None = None) -> None:
        """`setting` names the columns that an INSERT or UPDATE is given values for when it runs."""
        self._statement, self._setting = statement, setting
        self._on_sqlite = statement if on_sqlite is None else on_sqlite
        self._compiled: dict[type, _Compiled] = {}
        self._make_row: Callable[[Any], Any] | None = None

    def rows(self, connection: Connection, **parameters: object) -> Sequence[Any]:
        if connection.dialect.name == "sqlite":
            return connection.execute(self._on_sqlite, parameters).all()
        if driver := own_driver(connection):
            result = self._guarded(connection, self.run_on, driver, parameters)
            self._make_row = self._make_row or _row_maker([result.fname(n).decode() for n in range(result.nfields)])
            return driver.rows_of(result, self._make_row)
        cursor = self._through_a_cursor(connection, parameters)
        self._make_row = self._make_row or _row_maker([column[0] for column in cursor.description])
        return list(map(self._make_row, cursor.fetchall()))

    def scalar(self, connection: Connection, **parameters: object) -> Any:
        rows = self.rows(connection, **parameters)
        return rows[0][0] if rows else None

    def count(self, connection: Connection, **parameters: object) -> int:
        """Run it, and return how many rows it changed."""
        if connection.dialect.name == "sqlite":
            return connection.execute(self._on_sqlite, parameters, execution_options=_KEEP_COUNT).rowcount
        if driver := own_driver(connection):
            return int(self._guarded(connection, self.run_on, driver, parameters).command_tuples or 0)
        return int(self._through_a_cursor(connection, parameters).rowcount)

    def send(self, connection: Connection, **parameters: object) -> None:
        """Where nobody needs its result. On our own driver it travels with the next statement, or the COMMIT."""
        if driver := own_driver(connection):
            self._guarded(connection, self.queue_on, driver, parameters)
        else:
            self.count(connection, **parameters)

    def queue_on(self, driver: "Driver", parameters: dict[str, object]) -> None:
        compiled = self._numbered
        driver.queue(compiled.encoded, compiled.values(parameters))

    def run_on(self, driver: "Driver", parameters: dict[str, object]) -> Any:
        self.queue_on(driver, parameters)
        return driver.exchange()

    @cached_property
    def _numbered(self) -> "_Compiled":
        return _Compiled(self._statement, _libpq_dialect(), self._setting)

    def _guarded(self, connection: Connection, action: Callable[..., Any], *args: object) -> Any:
        return guarded(connection, self._numbered.sql, action, *args)

    def _through_a_cursor(self, connection: Connection, parameters: dict[str, object]) -> Any:
        dialect = connection.dialect
        if type(dialect) not in self._compiled:
            self._compiled[type(dialect)] = _Compiled(self._statement, dialect, self._setting)
        compiled = self._compiled[type(dialect)]
        return on_cursor(connection, compiled.sql, compiled.values(parameters))


_KEEP_COUNT = {"preserve_rowcount": True}


def spelt(template: str, **parts: tuple[str, str]) -> Statement:
    """SQL in which each part is given for PostgreSQL and then for SQLite. `{now}` is always there."""
    # As a subquery it is worked out once, not for each row.
    parts["now"] = (f"(SELECT {NOW[0].format(':clock_offset')})", NOW[1].format(":clock_offset"))
    on_postgresql, on_sqlite = (
        text(template.format_map({name: spellings[which] for name, spellings in parts.items()})) for which in (0, 1)
    )
    return Statement(on_postgresql, on_sqlite=on_sqlite.bindparams(CLOCK_OFFSET) if "{now}" in template else on_sqlite)


def upserting(table: Table, finish: Callable[[Any], Any], setting: Iterable[str]) -> Statement:
    """An INSERT with an ON CONFLICT, which `finish` adds."""
    on_postgresql, on_sqlite = (finish(upsert_for(dialect, table)) for dialect in ("postgresql", "sqlite"))
    return Statement(on_postgresql, on_sqlite=on_sqlite, setting=[name for name in setting if name in table.c])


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
    dialect: Dialect = postgresql.psycopg.dialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    return dialect


def _row_maker(names: list[str]) -> Callable[[Any], Any]:
    return partial(tuple.__new__, namedtuple("Row", names, rename=True))


def own_driver(connection: Connection) -> "Driver | None":
    """Known by its looks, so that a bus on SQLite need not import psycopg."""
    driver: Any = connection.connection.dbapi_connection
    return driver if hasattr(type(driver), "exchange") else None


def guarded(connection: Connection, sql: str, action: Callable[..., Any], *args: object) -> Any:
    """Act on the connection's driver. Errors, and a lost connection, are dealt with as SQLAlchemy always does."""
    if not connection.in_transaction():
        connection.begin()
    try:
        return action(*args)
    except BaseException as error:
        connection._handle_dbapi_exception(error, sql, None, None, None)


def on_cursor(connection: Connection, sql: str, parameters: Any = None) -> Any:
    """For an application's driver, or an async one. Returns the cursor."""

    def execute() -> Any:
        cursor: Any = pooled.cursor()
        if connection.dialect.driver != "psycopg" or connection.dialect.is_async:
            cursor.execute(sql, parameters)
        elif parameters is None:
            cursor.execute(sql, prepare=False)
        else:
            cursor.execute(sql, parameters, binary=True)
        return cursor

    pooled = connection.connection
    return guarded(connection, sql, execute)
