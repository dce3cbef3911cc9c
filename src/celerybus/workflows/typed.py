"""Gives a stored argument or result back the type that its annotation names."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from inspect import isroutine, unwrap
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from celerybus import payloads
from celerybus.errors import BusError, explain

RETURN = "return"


def restore(function: Callable[..., Any], name: str, stored: Any) -> Any:
    """`name` is a parameter's, or RETURN."""
    adapter = _adapter(_annotated(function), name)
    if adapter is None:
        return stored
    try:
        return adapter.validate_python(stored, strict=False, by_alias=False, by_name=True)
    except ValidationError as error:
        raise BusError(f"{_what(function, name)} does not fit its annotation: {explain(error)}.") from None


def round_trip(function: Callable[..., Any], name: str, value: object) -> tuple[str, Any]:
    """The stored text, and the value as a resumed run will see it, which is how every run must see it."""
    text = payloads.encode(value, _what(function, name))
    restored = restore(function, name, payloads.decode(text))
    is_annotated = _adapter(_annotated(function), name) is not None
    for before, after in _side_by_side(value, restored):
        if _has_lost_its_type(before, after, is_annotated):
            cure = (
                "an annotation that tells them apart, such as a Literal field in each member of a union"
                if is_annotated
                else "an annotation"
            )
            raise BusError(
                f"{_what(function, name)} would come back as another type, {type(after).__name__} "
                f"in place of {type(before).__name__}. It needs {cure}."
            )
    return text, restored


def _has_lost_its_type(before: object, after: object, is_annotated: bool) -> bool:
    if type(before) is type(after) or (_is_record(before) and isinstance(after, type(before))):
        return False
    if is_annotated:  # it may turn text into a UUID or a dict into a model, but not one model into another
        return _is_record(before) or (isinstance(before, Enum) and (isinstance(after, Enum) or before != after))
    return not isinstance(before, dict | list)


def _is_record(value: object) -> bool:
    return isinstance(value, BaseModel) or is_dataclass(value)


def _side_by_side(before: object, after: object) -> Iterator[tuple[object, object]]:
    yield before, after
    if isinstance(before, dict | set | frozenset) and isinstance(after, dict | set | frozenset):
        yield from zip({*before} - {*after}, {*after} - {*before}, strict=False)
    if isinstance(before, dict) and isinstance(after, dict):
        pairs: Iterable[tuple[object, object]] = ((item, after[key]) for key, item in before.items() if key in after)
    else:
        pairs = zip(_parts(before), _parts(after), strict=False)
    for pair in pairs:
        yield from _side_by_side(*pair)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, BaseModel):
        return [getattr(value, name, None) for name in type(value).model_fields]
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    return value if isinstance(value, list | tuple) else ()


def _what(function: Callable[..., Any], name: str) -> str:
    return f"The {'result' if name == RETURN else f'argument {name!r}'} of {name_of(function)}"


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)


def _annotated(function: Callable[..., Any]) -> Any:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__func__", function) if isroutine(function) else type(function).__call__


@lru_cache(maxsize=4096)
def _adapter(function: Any, name: str) -> TypeAdapter[Any] | None:
    if name not in getattr(function, "__annotations__", ()):
        return None
    # One at a time, because the others may name types that are imported only for the type checker.
    alone = SimpleNamespace(__annotations__={name: function.__annotations__[name]})
    try:
        hint = get_type_hints(alone, getattr(unwrap(function), "__globals__", {}), include_extras=True)[name]
        return None if hint in (type(None), Any, object) else TypeAdapter(hint)
    except (NameError, PydanticUserError):
        return None
