"""Statements of the hot path, which go to PostgreSQL's driver without passing through SQLAlchemy each time."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from sqlalchemy import Connection, Dialect, text

from celerybus.store.sql import CLOCK_OFFSET, SQLITE_NOW, clock


class Statement:
    """Compiled once. That halves the time of a short statement, and fetches rows faster.

    On PostgreSQL its rows are as the driver gives them, so it suits columns that need no conversion.
    """

    def __init__(self, statement: Any, *, on_sqlite: Any = None, setting: Sequence[str] | None = None) -> None:
        """`setting` names the columns that an INSERT or UPDATE is given values for when it runs."""
        self._statement, self._setting = statement, setting
        self._on_sqlite = statement if on_sqlite is None else on_sqlite
        self._compiled: dict[type, _Compiled] = {}

    def rows(self, connection: Connection, **parameters: object) -> Sequence[Any]:
        if connection.dialect.name == "sqlite":
            return connection.execute(self._on_sqlite, parameters).all()
        compiled = self._for(connection.dialect)
        return compiled.named(compiled.run(connection, parameters))

    def count(self, connection: Connection, **parameters: object) -> int:
        """Run it, and return how many rows it changed."""
        if connection.dialect.name == "sqlite":
            return connection.execute(self._on_sqlite, parameters, execution_options=_KEEP_COUNT).rowcount
        return int(self._for(connection.dialect).run(connection, parameters).rowcount)

    def _for(self, dialect: Dialect) -> "_Compiled":
        if type(dialect) not in self._compiled:
            self._compiled[type(dialect)] = _Compiled(self._statement, dialect, self._setting)
        return self._compiled[type(dialect)]


_KEEP_COUNT = {"preserve_rowcount": True}


def spelt(template: str, **parts: tuple[str, str]) -> Statement:
    """SQL in which each part is given for PostgreSQL and then for SQLite. `{now}` is always there."""
    parts["now"] = ("statement_timestamp() + make_interval(secs => :clock_offset)", f"{SQLITE_NOW} + :clock_offset")
    on_postgresql, on_sqlite = (
        text(template.format_map({name: spellings[which] for name, spellings in parts.items()})) for which in (0, 1)
    )
    return Statement(on_postgresql, on_sqlite=on_sqlite.bindparams(CLOCK_OFFSET) if "{now}" in template else on_sqlite)


class _Compiled:
    def __init__(self, statement: Any, dialect: Dialect, setting: Sequence[str] | None) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=list(setting or ()))
        self._sql = str(compiled)
        self._order = compiled.positiontup if compiled.positional else None
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        self._fixed = {name: bind.value for name, bind in binds.items() if not bind.required}
        converters = {name: bind.type.dialect_impl(dialect).bind_processor(dialect) for name, bind in binds.items()}
        self._converters: dict[str, Callable[[Any], Any]] = {name: each for name, each in converters.items() if each}
        self._row: Any = None

    def run(self, connection: Connection, given: dict[str, object]) -> Any:
        values = {**self._fixed, **given, "clock_offset": clock.offset}
        for name, convert in self._converters.items():
            values[name] = convert(values[name])
        return on_driver(connection, self._sql, values if self._order is None else [values[n] for n in self._order])

    def named(self, cursor: Any) -> Sequence[Any]:
        if self._row is None:
            self._row = namedtuple("Row", [column[0] for column in cursor.description], rename=True)  # type: ignore[misc]
        return list(map(tuple.__new__, repeat(self._row), cursor.fetchall()))


def command(connection: Connection, sql: str) -> None:
    """Like `on_driver`, for SQL without parameters whose rows nobody reads. On our own driver it needs no cursor."""
    driver: Any = connection.connection.dbapi_connection
    if not connection.in_transaction() or not hasattr(type(driver), "command"):
        on_driver(connection, sql)
        return
    try:
        driver.command(sql)
    except BaseException as error:
        connection._handle_dbapi_exception(error, sql, None, None, None)


def on_driver(connection: Connection, sql: str, parameters: Any = None) -> Any:
    """Returns the cursor. Errors, and a lost connection, are dealt with as SQLAlchemy always does."""
    if not connection.in_transaction():
        connection.begin()
    pooled = connection.connection
    try:
        cursor: Any = pooled.cursor()
        if connection.dialect.driver != "psycopg" or connection.dialect.is_async:
            cursor.execute(sql, parameters)
        elif parameters is None:
            cursor.execute(sql, prepare=False)
        else:
            cursor.execute(sql, parameters, binary=True)
    except BaseException as error:
        connection._handle_dbapi_exception(error, sql, None, None, None)
    return cursor
