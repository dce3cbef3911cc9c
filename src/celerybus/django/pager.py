"""Reads a QuerySet page by page, each time from the last key onwards."""

from collections.abc import Sequence
from enum import Enum
from functools import reduce
from operator import or_
from typing import Any
from uuid import UUID

from django.core.exceptions import FieldDoesNotExist
from django.db.models import Manager, Q, QuerySet

from celerybus.model.names import digest
from celerybus.store.keyset import CannotWalk, Position

_Id = str | int | UUID | Enum


class QuerySetPager:
    """A page is all the rows between two keys, so a key that is not unique skips nothing."""

    def __init__(self, given: object, key: object) -> None:
        rows: Any = given.all() if isinstance(given, Manager) else given
        if not isinstance(rows, QuerySet):
            raise CannotWalk(f"In a Django project ctx.pages takes a QuerySet, not {type(rows).__name__}.")
        query = rows.query
        if query.is_sliced:
            raise CannotWalk("ctx.pages sets the query's limit itself: pass size=, and leave the loop to stop early.")
        if query.combinator:
            raise CannotWalk(f"ctx.pages cannot filter a {query.combinator}(). Combine the filters with | or &.")
        if key is None and (query.distinct_fields or (query.values_select and (query.distinct or query.group_by))):
            raise CannotWalk("ctx.pages cannot tell this query's key. Pass the names of its fields as key=.")
        names = ["pk"] if key is None else list(key) if isinstance(key, list | tuple) else [key]
        self._key = [column for name in names or [key] for column in _columns(rows, name)]
        ordering = [column for name in query.order_by for column in _columns(rows, name, is_ordering=True)]
        if ordering not in ([], self._key) or not query.standard_ordering:
            raise _ordered_otherwise()
        self._rows = rows.order_by(*self._key)

    def fingerprint(self) -> str:
        """By its key and filter. Times and lists may differ from attempt to attempt."""
        filters: list[Any] = list(self._rows.query.where.leaves())
        return digest(
            [self._rows.model._meta.label, *self._key],
            [str(getattr(getattr(each, "lhs", None), "target", "")) for each in filters],
            [each.rhs for each in filters if isinstance(getattr(each, "rhs", None), _Id)],
        )

    def refuse_null_keys(self) -> None:
        """A row whose key is NULL would be on no page."""
        if self._rows.filter(reduce(or_, (Q((f"{name}__isnull", True)) for name in self._key))).exists():
            raise CannotWalk("ctx.pages met a row whose key is NULL. Pass fields that never are as key=.")

    def page(self, after: Position | None, size: int) -> tuple[Sequence[Any], Position | None]:
        rest = self._rows if after is None else self._rows.filter(self._beyond(after, "gt", "gt"))
        keys = list(rest.prefetch_related(None).values_list(*self._key)[:size])
        if not keys:
            return [], None
        last = list(keys[-1])
        if last == after or None in last:
            raise CannotWalk("ctx.pages cannot get past a key that is NULL or inexact. Pass other fields as key=.")
        return list(rest.filter(self._beyond(last, "lt", "lte"))), last

    def _beyond(self, position: Position, lookup: str, last_lookup: str) -> Q:
        """Compares several columns as one, in such a way that an index on them serves."""
        *leading, (name, value) = zip(self._key, position, strict=True)
        condition = Q((f"{name}__{last_lookup}", value))
        for name, value in reversed(leading):
            condition = Q((f"{name}__{lookup}e", value)) & (Q((f"{name}__{lookup}", value)) | condition)
        return condition


def _columns(rows: Any, name: object, *, is_ordering: bool = False) -> list[str]:
    """A foreign key is named by its column, or it would be ordered as the model that it leads to is."""
    if isinstance(name, str):
        if name in rows.query.annotations:
            return [name]
        meta = rows.model._meta
        try:
            fields = meta.pk_fields if name == "pk" else [meta.get_field(name)]
        except FieldDoesNotExist:
            fields = []
        if fields and all(getattr(field, "column", None) and not field.many_to_many for field in fields):
            return [field.attname for field in fields]
    if is_ordering:
        raise _ordered_otherwise()
    raise CannotWalk(
        f"key= takes the name of one of the model's fields or annotations, or a list of them, not {name!r}."
    )


def _ordered_otherwise() -> CannotWalk:
    return CannotWalk("ctx.pages orders the query by its key. Remove order_by(), or pass its fields as key=.")
