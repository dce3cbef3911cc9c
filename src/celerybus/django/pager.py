"""Reads a QuerySet page by page, each time from the last key onwards."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from django.core.exceptions import FieldDoesNotExist
from django.db.models import Manager, Q, QuerySet

from celerybus.django.internals import filters_of, shape_of
from celerybus.model.names import digest
from celerybus.store.keyset import CannotWalk, Position, _Id


class QuerySetPager:
    """A page is all the rows between two keys, so a key that is not unique skips nothing."""

    def __init__(self, given: object, key: object) -> None:
        rows: Any = given.all() if isinstance(given, Manager) else given
        if not isinstance(rows, QuerySet):
            raise CannotWalk(f"In a Django project ctx.pages takes a QuerySet, not {type(rows).__name__}.")
        shape = shape_of(rows)
        if shape.is_sliced:
            raise CannotWalk("ctx.pages sets the query's limit itself: pass size=, and leave the loop to stop early.")
        if shape.combined_by:
            raise CannotWalk(f"ctx.pages cannot filter a {shape.combined_by}(). Combine the filters with | or &.")

        def columns(names: Iterable[object]) -> list[str | None]:
            return [column for name in names for column in _columns(rows.model, shape.annotations, name)]

        found = columns(["pk"] if key is None else key if isinstance(key, list | tuple) else [key])
        self._key = [column for column in found if column]
        if not found or self._key != found:
            raise CannotWalk(f"key= takes the name of a field or an annotation, or a list of them, not {key!r}.")
        # Ordering by anything else would split the groups.
        if shape.merged_by is not None and not set(self._key) <= set(columns(shape.merged_by)):
            raise CannotWalk("ctx.pages cannot tell this query's key. Pass as key= what it is grouped or distinct by.")
        if columns(shape.ordering) not in ([], self._key) or shape.is_reversed:
            raise CannotWalk("ctx.pages orders the query by its key. Remove order_by(), or pass its fields as key=.")
        self._rows = rows.order_by(*self._key)

    def fingerprint(self) -> str:
        """By its key and filter. Times and lists may differ from attempt to attempt."""
        filters = list(filters_of(self._rows))
        return digest(
            [self._rows.model._meta.label, *self._key],
            [field for field, _ in filters],
            [value for _, value in filters if isinstance(value, _Id)],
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


def _columns(model: Any, annotations: list[str], name: object) -> Sequence[str | None]:
    """None for what is not one. A foreign key goes by its column, or it would be ordered as its own model is."""
    if isinstance(name, str) and name in annotations:
        return [name]
    try:
        fields = model._meta.pk_fields if name == "pk" else [model._meta.get_field(name)]
    except FieldDoesNotExist:
        return [None]
    return [field.attname if getattr(field, "column", None) and not field.many_to_many else None for field in fields]
