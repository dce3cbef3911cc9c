"""An enum is stored as its value, which a field such as `Status | str` would read as plain text."""

from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel

_COLLECTIONS = (list, tuple, set, frozenset)

Members = list[tuple[str, str]]  # the name of each one's enum, and its own


@lru_cache(maxsize=1024)
def in_unions(model: Any) -> dict[str, dict[str, type[Enum]]]:
    """For each field that has enums in a union: those, by name."""
    found = {
        name: {each.__name__: each for each in _enums(field.annotation)} for name, field in model.model_fields.items()
    }
    return {name: enums for name, enums in found.items() if enums}


def members_in(model: BaseModel) -> dict[str, Members]:
    """By field."""
    found = {
        name: sorted(
            {(type(each).__name__, each.name) for each in _leaves(getattr(model, name)) if type(each) in enums.values()}
        )
        for name, enums in in_unions(type(model)).items()
    }
    return {name: members for name, members in found.items() if members}


def restore(model: BaseModel, by_field: Mapping[str, Members]) -> None:
    """Passes over fields, enums and members that a deploy has removed."""
    for name, members in by_field.items():
        enums = in_unions(type(model)).get(name, {})
        known = [enums[enum][member] for enum, member in members if enum in enums and member in enums[enum].__members__]
        if known:  # not by setattr, since the model may be frozen
            vars(model)[name] = _with(getattr(model, name), [each for each in known if isinstance(each, str | int)])


def _enums(annotation: Any, *, in_union: bool = False) -> Iterator[type[Enum]]:
    if in_union and isinstance(annotation, type) and issubclass(annotation, Enum):
        yield annotation
    parts = [part for part in get_args(annotation) if part is not type(None)]
    for part in parts:
        yield from _enums(part, in_union=in_union or (len(parts) > 1 and get_origin(annotation) in (Union, UnionType)))


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, *_COLLECTIONS):
        for part in value.items() if type(value) is dict else value:
            yield from _leaves(part)
    else:
        yield value


def _with(value: Any, members: list[Any]) -> Any:
    if type(value) in (dict, *_COLLECTIONS):
        return type(value)(_with(part, members) for part in (value.items() if type(value) is dict else value))
    return next((each for each in members if type(each.value) is type(value) and each.value == value), value)
