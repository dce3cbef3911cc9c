"""The single values in a stored payload, each with the place where it stands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json


class Value(NamedTuple):
    path: str  # the same for the items of a list
    field: str
    meaning: str  # customer_id, for the `id` of a `customer` and for each of the `customer_ids` too
    text: str

    @property
    def spelt_out(self) -> str:
        return f"{self.meaning}={self.text}"


def values_in(column: str, stored: str | None) -> Iterator[Value]:
    try:
        whole = from_json(stored or "null")
    except ValueError:
        whole = stored
    return _within(column, column, column, whole)


def _within(path: str, field: str, meaning: str, value: Any) -> Iterator[Value]:
    if isinstance(value, list):
        for item in value:
            yield from _within(path, field, meaning.removesuffix("s"), item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key.startswith("$"):  # a tag of `payloads`
                yield from _within(path, field, meaning, item)
            elif "@" in key or any(map(str.isdigit, key)):  # a mapping by id
                yield Value(f"{path} keys", "", meaning.removesuffix("s"), key)
                yield from _within(f"{path}.*", key, key, item)
            else:
                yield from _within(f"{path}.{key}", key, f"{meaning}_id" if key in ("id", "pk") else key, item)
    elif value is not None:
        yield Value(path, field, meaning, str(value))
