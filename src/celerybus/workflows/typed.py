"""Gives a stored argument or result back the type that its annotation names."""

from collections.abc import Callable
from functools import lru_cache, partial
from inspect import isroutine, unwrap
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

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
    if _adapter(_annotated(function), name) is None and _shape(restored) != _shape(value):
        raise BusError(f"{_what(function, name)} needs an annotation, or it would come back as another type.")
    return text, restored


def _shape(value: object) -> object:
    if isinstance(value, dict):
        return [_shape(item) for item in value.values()], dict
    return [_shape(item) for item in value] if isinstance(value, list | tuple) else type(value)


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
