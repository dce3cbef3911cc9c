"""Column types and expressions that work on every database, by way of each one's `Spelling`."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json
from sqlalchemy import (
    ColumnElement,
    Connection,
    DateTime,
    Dialect,
    Float,
    Integer,
    Select,
    Table,
    Text,
    TypeDecorator,
    bindparam,
    cast,
    literal,
    literal_column,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from celerybus.store.backends.registry import spelling_for
from celerybus.store.backends.spelling import CLOCK_OFFSET
from celerybus.store.backends.spelling import clock as clock


class Moment(TypeDecorator[datetime]):
    """An aware datetime, kept as seconds since 1970 where the database has no type for one."""

    impl = DateTime
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return Float() if _as_seconds(dialect) else DateTime(timezone=True)

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> Any:
        return value.timestamp() if value is not None and _as_seconds(dialect) else value

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], datetime | None]:
        if _as_seconds(dialect):
            return lambda value: None if value is None else datetime.fromtimestamp(value, UTC)
        return lambda value: None if value is None else value.astimezone(UTC)


def _as_seconds(dialect: Dialect) -> bool:
    return spelling_for(dialect.name).keeps_time_as_seconds


class Numbers(TypeDecorator[Iterable[Any]]):
    """A list as one parameter, so that a statement's text is the same for any length."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Iterable[Any] | None, dialect: Dialect) -> str:
        return spelling_for(dialect.name).numbers(value)


class _Json(TypeDecorator[Iterable[str]]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Iterable[str] | None, dialect: Dialect) -> str:
        return to_json(value).decode()


def construct(piece: str, kind: TypeEngine[Any] | None = None) -> Any:
    """A function that makes an expression of this type, from the field of `Spelling` that is named `piece`."""
    made = type(piece, (FunctionElement,), {"inherit_cache": True, **({"type": kind} if kind else {})})

    @compiles(made)
    def spell(element: FunctionElement[Any], compiler: SQLCompiler, **how: Any) -> str:
        template: str = getattr(spelling_for(compiler.dialect.name), piece)
        return template.format(*(compiler.process(part, **how) for part in element.clauses))

    return made


_Now = construct("time_in", Moment())
_Between = construct("seconds_between", Float())
_Among = construct("among")
_OneOf = construct("one_of")
_Rows = construct("at_addresses")
_Address = construct("address")
_ForEach = construct("deliveries_for_each")

in_seconds = construct("to_seconds", Float())  # since 1970, without losing a microsecond
bytes_of = construct("bytes_of", Integer())


def now(plus: float | ColumnElement[float] | None = None) -> ColumnElement[datetime]:
    moment: ColumnElement[datetime] = _Now(CLOCK_OFFSET if plus is None else CLOCK_OFFSET + cast(plus, Float))
    return moment


def now_in_seconds() -> ColumnElement[float]:
    moment: ColumnElement[float] = in_seconds(now())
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
    """For an UPDATE or DELETE: the rows that `query` finds, except those that others have locked, unless `wait`."""
    condition: ColumnElement[bool] = _Rows(_addresses(query, wait=wait))
    return condition


def taken_for_each(numbers: str, query: Callable[[Any], Select[Any]]) -> ColumnElement[bool]:
    """The same for deliveries, with a query for each integer in the parameter `numbers`."""
    found = _addresses(query(literal_column("one.value")), wait=False)
    condition: ColumnElement[bool] = _ForEach(bindparam(numbers, type_=Numbers()), found)
    return condition


def _addresses(query: Select[Any], *, wait: bool) -> Any:
    addresses = query.with_only_columns(_Address(), maintain_column_froms=True).correlate(None)
    return addresses.with_for_update(skip_locked=not wait).scalar_subquery()


def constant(word: str) -> ColumnElement[str]:
    """A fixed word, written into the statement because a parameter would hide it from partial indexes."""
    return literal_column(f"'{word}'", Text)


def upsert(connection: Connection, table: Table) -> Any:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return spelling_for(connection.dialect.name).upsert(table)
