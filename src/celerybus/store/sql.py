"""The few pieces of SQL that SQLite and PostgreSQL spell differently, so that statements are written once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json
from sqlalchemy import (
    ColumnElement,
    Connection,
    DateTime,
    Dialect,
    Float,
    Select,
    Table,
    Text,
    TypeDecorator,
    bindparam,
    cast,
    literal,
    literal_column,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine


@dataclass
class Clock:
    """Time is the database's. A test can move it on for this process by `offset` seconds."""

    offset: float = 0.0


clock = Clock()

# The time so many seconds from now, for PostgreSQL and for SQLite.
NOW = ("(statement_timestamp() + make_interval(secs => {0}))", "((julianday('now') - 2440587.5) * 86400.0 + {0})")


def is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"


class Moment(TypeDecorator[datetime]):
    """An aware datetime: a timestamptz on PostgreSQL, seconds since 1970 on SQLite."""

    impl = DateTime
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return Float() if dialect.name == "sqlite" else DateTime(timezone=True)

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> Any:
        return value.timestamp() if value is not None and dialect.name == "sqlite" else value

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], datetime | None]:
        if dialect.name == "sqlite":
            return lambda value: None if value is None else datetime.fromtimestamp(value, UTC)
        return lambda value: None if value is None else value.astimezone(UTC)


class Numbers(TypeDecorator[Iterable[Any]]):
    """A list as one parameter, so that a statement's text is the same for any length."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Iterable[Any] | None, dialect: Dialect) -> str:
        return to_json(value).decode() if dialect.name == "sqlite" else array_text(value)


class _Json(TypeDecorator[Iterable[str]]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Iterable[str] | None, dialect: Dialect) -> str:
        return to_json(value).decode()


def array_text(numbers: object) -> str:
    """A PostgreSQL array, made several times faster than the driver would."""
    return f"{{{to_json(numbers).decode()[1:-1]}}}"


def construct(name: str, kind: TypeEngine[Any] | None, on_sqlite: str, on_postgresql: str) -> Any:
    made = type(name, (FunctionElement,), {"inherit_cache": True, **({"type": kind} if kind else {})})

    @compiles(made)
    def spell(element: FunctionElement[Any], compiler: SQLCompiler, **how: Any) -> str:
        template = on_sqlite if compiler.dialect.name == "sqlite" else on_postgresql
        return template.format(*(compiler.process(part, **how) for part in element.clauses))

    return made


_Now = construct("Now", Moment(), on_postgresql=NOW[0], on_sqlite=NOW[1])
_Between = construct("Between", Float(), "({1} - {0})", "date_part('epoch', {1} - {0})")
# Without the subquery PostgreSQL would parse the list again for each row that it filters.
_Among = construct(
    "Among",
    None,
    "({0} IN (SELECT value FROM json_each({1})))",
    "({0} = ANY(CAST((SELECT CAST({1} AS bigint[])) AS bigint[])))",
)
_OneOf = construct(
    "OneOf",
    None,
    "({0} IN (SELECT value FROM json_each({1})))",
    "({0} = ANY(ARRAY(SELECT json_array_elements_text(CAST({1} AS json)))))",
)
_Rows = construct("Rows", None, "(rowid IN {0})", "(ctid = ANY(ARRAY{0}))")
_Address = construct("Address", None, "rowid", "ctid")

CLOCK_OFFSET = bindparam("clock_offset", type_=Float, callable_=lambda: clock.offset)


def now(plus: float | ColumnElement[float] | None = None) -> ColumnElement[datetime]:
    moment: ColumnElement[datetime] = _Now(CLOCK_OFFSET if plus is None else CLOCK_OFFSET + cast(plus, Float))
    return moment


def seconds_since(moment: Any) -> ColumnElement[float]:
    elapsed: ColumnElement[float] = _Between(moment, now())
    return elapsed


def among(column: Any, numbers: str | Iterable[int]) -> ColumnElement[bool]:
    """`column` is one of these integers, or of those in the parameter with this name."""
    values = bindparam(numbers, type_=Numbers()) if isinstance(numbers, str) else literal(list(numbers), Numbers())
    condition: ColumnElement[bool] = _Among(column, values)
    return condition


def one_of(column: Any, parameter: str) -> ColumnElement[bool]:
    """`column` is one of the texts in the parameter with this name."""
    condition: ColumnElement[bool] = _OneOf(column, bindparam(parameter, type_=_Json()))
    return condition


def taken_by(query: Select[Any], *, wait: bool = False) -> ColumnElement[bool]:
    """For an UPDATE or DELETE: the rows that `query` finds, but for those that others have locked."""
    addresses = query.with_only_columns(_Address(), maintain_column_froms=True).correlate(None)
    condition: ColumnElement[bool] = _Rows(addresses.with_for_update(skip_locked=not wait).scalar_subquery())
    return condition


def constant(word: str) -> ColumnElement[str]:
    """A word of ours, written into the statement: a parameter would hide it from partial indexes."""
    return literal_column(f"'{word}'", Text)


def quoted_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quoted_text(value: str) -> str:
    """A literal for PostgreSQL, for statements that must go without parameters. It suits any setting of the server."""
    return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"


def upsert_for(dialect: str, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that takes ON CONFLICT."""
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    return upsert_for(connection.dialect.name, table)
