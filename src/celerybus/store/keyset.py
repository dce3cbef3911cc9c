"""Reads an application's query page by page, each time from the last key onwards."""

from collections.abc import Sequence
from enum import Enum
from itertools import product
from typing import TYPE_CHECKING, Any
from uuid import UUID

from sqlalchemy import BindParameter, ColumnClause, Select, literal, or_, select, tuple_, type_coerce
from sqlalchemy.sql import visitors
from sqlalchemy.types import UserDefinedType

from celerybus.model.errors import BusError
from celerybus.model.names import digest
from celerybus.model.outcomes import PermanentError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

Position = list[Any]
_Id = str | int | UUID | Enum


class CannotWalk(BusError, PermanentError):
    """Fails the tick at once: its retries would only hold up the job's later ticks."""


class _AsStored(UserDefinedType[Any]):
    """A key goes back to the database as it came. Converted, SQLite's '12:00:00' would return as '12:00:00.000000'."""

    cache_ok = True


class Keyset:
    """A page is all the rows between two keys, so a key that is not unique skips nothing."""

    def __init__(self, query: object, key: Any) -> None:
        if not isinstance(query, Select):
            raise CannotWalk(f"ctx.pages takes a select(), not {type(query).__name__}.")
        self._key = _primary_key(query) if key is None else list(key) if isinstance(key, list | tuple) else [key]
        if not self._key or not all(hasattr(column, "label") for column in self._key):
            raise CannotWalk(f"key= takes a column, such as Order.id, or a list of them, not {key!r}.")
        # A query has a clause if it differs from itself without that clause.
        if not query.compare(query.limit(None).offset(None)):
            raise CannotWalk("ctx.pages sets the query's limit itself: pass size=, and leave the loop to stop early.")
        orders = [(), *product(*((column, column.asc()) for column in self._key))]
        if not any(query.compare(query.order_by(None).order_by(*order)) for order in orders):
            raise CannotWalk("ctx.pages orders the query by its key. Remove order_by(), or pass its columns as key=.")
        described = query.column_descriptions
        self._selects_one_thing = len(described) == 1
        self._selects_objects = self._selects_one_thing and described[0].get("entity") is described[0]["expr"]
        self._query = query.order_by(None).order_by(*self._key)

    def fingerprint(self) -> str:
        """Tells one loop from another, by its key and filter. Times and lists may differ from attempt to attempt."""
        where = self._query.whereclause
        parts = list(visitors.iterate(where)) if where is not None else []
        return digest(
            [str(column.expression) for column in self._key],
            # The name of an unlabelled expression holds its address, as in "%(1405 max)s".
            [part.name for part in parts if isinstance(part, ColumnClause) and "%(" not in part.name],
            [part.value for part in parts if isinstance(part, BindParameter) and isinstance(part.value, _Id)],
        )

    def refuse_null_keys(self, session: "Session") -> None:
        """A row whose key is NULL would be on no page."""
        with_null = self._query.order_by(None).where(or_(*(column.is_(None) for column in self._key)))
        if session.scalar(select(literal(1)).select_from(self._keys_of(with_null, 1)[0].table)):
            raise CannotWalk("ctx.pages met a row whose key is NULL. Pass columns that never are as key=.")

    def page(self, session: "Session", after: Position | None, size: int) -> tuple[Sequence[Any], Position | None]:
        """The rows after a key, as objects or values if the query selects one thing, and the key that they end at."""
        key = tuple_(*self._key)
        query = self._query if after is None else self._query.where(key > _bound(after))
        keys = self._keys_of(query, size)
        as_stored = (type_coerce(column, _AsStored()) for column in keys)
        found = session.execute(select(*as_stored).order_by(*(column.desc() for column in keys)).limit(1)).first()
        if found is None:
            return [], None
        last = list(found)
        if last == after or None in last:
            raise CannotWalk("ctx.pages cannot get past a key that is NULL or inexact. Pass other columns as key=.")
        result = session.execute(query.where(key <= _bound(last)))
        if self._selects_objects:  # a join may give each of them several times
            return result.scalars().unique(id).all(), last
        return result.scalars().all() if self._selects_one_thing else result.all(), last

    def _keys_of(self, query: Select[Any], size: int) -> list[Any]:
        labelled = [column.label(f"page_key_{index}") for index, column in enumerate(self._key)]
        first_rows = query.add_columns(*labelled).limit(size).subquery()
        return [first_rows.c[column.name] for column in labelled]


def _bound(position: Position) -> Any:
    return tuple_(*(literal(value, _AsStored()) for value in position))


def _primary_key(query: Select[Any]) -> list[Any]:
    tables = dict.fromkeys(getattr(column, "table", None) for column in query.selected_columns)
    key = [column for table in tables if table is not None for column in table.primary_key]
    is_grouped, is_distinct = not query.compare(query.group_by(None)), query.compare(query.distinct())
    if not key or is_grouped or (is_distinct and not all(map(query.selected_columns.contains_column, key))):
        raise CannotWalk("ctx.pages cannot tell this query's rows apart by a primary key. Pass columns as key=.")
    return key
