"""Looking inside values. A *record* is an instance of a pydantic model or of a dataclass."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel, RootModel

_SCALARS = frozenset({str, int, float, bool, type(None)})


def is_record(value: object) -> bool:
    return isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type))


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """A record's fields, a mapping's items or a sequence's by position. None for anything else."""
    if type(value) in _SCALARS:
        return None
    if isinstance(value, BaseModel):
        return {name: vars(value).get(name) for name in type(value).model_fields} | (value.model_extra or {})
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    return {field.name: getattr(value, field.name, None) for field in fields(value)} if is_record(value) else None


def within(value: object) -> Iterator[Any]:
    """The value, and all that it holds at any depth."""
    yield value
    for part in (parts_of(value) or {}).values():
        yield from within(part)


def records_beside(value: Any, plain: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each record in a value, with the dict that stands for it in `plain`, the value as it is decoded."""
    if isinstance(value, RootModel):
        yield from records_beside(value.root, plain)
        return
    ours, theirs = parts_of(value), parts_of(plain)
    if ours is None or theirs is None:
        return
    if not is_record(value):
        for pair in zip(ours.values(), theirs.values(), strict=False):
            yield from records_beside(*pair)
    elif isinstance(plain, dict):
        for name in ours:
            if name in plain:
                yield from records_beside(ours[name], plain[name])
        yield value, plain
