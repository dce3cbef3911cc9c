"""Reads an application's query page by page, each time from the last key onwards."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import Enum, Select, literal, tuple_

from celerybus.errors import BusError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


class Keyset:
    def __init__(self, query: object, key: Any) -> None:
        if not isinstance(query, Select):
            raise BusError(f"ctx.pages takes a select(), not {type(query).__name__}.")
        self._key = _primary_key(query) if key is None else list(key) if isinstance(key, list | tuple) else [key]
        # SQLAlchemy has no public way to read these clauses back.
        if query._has_row_limiting_clause:
            raise BusError("ctx.pages sets the query's limit itself: pass size=, and leave the loop to stop early.")
        ordered_by = [str(clause).removesuffix(" ASC") for clause in query._order_by_clauses]
        if ordered_by and ordered_by != [str(column.expression) for column in self._key]:
            raise BusError("ctx.pages orders the query by its key. Remove order_by(), or pass unique columns as key=.")
        described = query.column_descriptions
        self._width = len(described)
        self._has_entities = any(each.get("entity") is each["expr"] for each in described)
        labelled = (column.label(None) for column in self._key)
        self._query = query.order_by(None).order_by(*self._key).add_columns(*labelled)

    def page(self, session: "Session", after: Sequence[Any] | None, size: int) -> tuple[Sequence[Any], list[Any]]:
        """The rows after a key, as objects or values if the query selects one thing, and the last row's key."""
        query = self._query.limit(size)
        if after is not None:
            bounds = (literal(value, column.type) for column, value in zip(self._key, after, strict=True))
            query = query.where(tuple_(*self._key) > tuple_(*bounds))
        result = session.execute(query)
        fetched = (result.unique() if self._has_entities and self._width == 1 else result).freeze()
        rows = fetched().all()
        if not rows:
            return [], []
        last = list(rows[-1][self._width :])
        if any(value is None for row in (rows[0], rows[-1]) for value in row[self._width :]):
            raise BusError("ctx.pages met a row whose key is NULL. Pass unique, non-null columns as key=.")
        # An enum is stored by its name, which is also how its column takes it back.
        last = [
            getattr(value, "name", value) if isinstance(column.type, Enum) else value
            for column, value in zip(self._key, last, strict=True)
        ]
        return [row[0] for row in rows] if self._width == 1 else fetched().columns(*range(self._width)).all(), last


def _primary_key(query: Select[Any]) -> list[Any]:
    tables = dict.fromkeys(getattr(column, "table", None) for column in query.selected_columns)
    key = [column for table in tables if table is not None for column in table.primary_key]
    if (
        not key
        or query._group_by_clauses
        or (query._distinct and not all(map(query.selected_columns.contains_column, key)))
    ):
        raise BusError("ctx.pages cannot tell this query's rows apart by a primary key. Pass unique columns as key=.")
    return key
