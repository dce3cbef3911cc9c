"""Gives a stored argument or result back the type that its annotation names."""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache, partial
from inspect import isroutine, unwrap
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from celerybus.model import payloads
from celerybus.model.errors import BusError, explain
from celerybus.model.payloads.parts import is_record
from celerybus.model.payloads.trip import Change, changes, require_intact
from celerybus.model.payloads.unset import mark_unset, unset_in
from celerybus.workflows.sets import with_sorted_sets

RETURN = "return"
PLAIN = frozenset({str, int, bool, type(None)})  # they have no parts, and are stored as they are

_TELL_APART = "It needs an annotation that tells them apart, such as a Literal field in each member of a union."


class Stored(NamedTuple):
    text: str
    unset: str | None


def restore(function: Callable[..., Any], name: str, decoded: Any, unset: str | None = None) -> Any:
    """`name` is a parameter's, or RETURN."""
    value = _validated(function, name, decoded)
    if type(value) in PLAIN:
        return value
    mark_unset(value, unset)
    return with_sorted_sets(value)


def round_trip(function: Callable[..., Any], name: str, value: object) -> tuple[Stored, Any]:
    """What to store, and the value as a resumed run will see it, which is how every run must see it."""
    what = _what(function, name)
    text = payloads.encode(value, what)
    arrived = _validated(function, name, payloads.decode(text))
    if type(value) in PLAIN and type(arrived) is type(value) and arrived == value:
        return Stored(text, None), arrived
    if _adapter(_annotated(function), name) is None:
        require_intact(value, arrived, text, what, excused=_is_plain_container, cure="It needs an annotation.")
        return Stored(text, None), with_sorted_sets(arrived)

    require_intact(value, arrived, text, what, excused=_is_conversion, cure=_TELL_APART)
    mark_unset(arrived, unset_in(value))
    if any(not change.is_equal for change in changes(value, arrived)):
        # What the annotation made of it is stored, or each resume would run its validators and factories anew.
        value, text = arrived, payloads.encode(arrived, what)
        require_intact(value, _validated(function, name, payloads.decode(text)), text, what, cure=_TELL_APART)
    return Stored(text, unset_in(arrived)), with_sorted_sets(arrived)


def _validated(function: Callable[..., Any], name: str, decoded: Any) -> Any:
    adapter = _adapter(_annotated(function), name)
    if adapter is None:
        return decoded
    try:
        value = adapter.validate_python(decoded, strict=False, by_alias=False, by_name=True)
        return list(value) if isinstance(value, Iterator) else value  # pydantic reads an Iterable lazily, and once
    except Exception as error:
        why = explain(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        raise BusError(f"{_what(function, name)} does not fit its annotation: {why}.") from None


def _is_plain_container(change: Change) -> bool:
    return change.is_equal and isinstance(change.sent, dict | list | set | frozenset)


def _is_conversion(change: Change) -> bool:
    """An annotation may turn text into a UUID or a dict into a model, but not one model into another."""
    sent, arrived = change.sent, change.arrived
    if change.is_equal:
        return True
    if change.in_record or is_record(sent) or isinstance(sent, Enum):
        return False
    if isinstance(sent, dict | list) and type(sent) is type(arrived):
        return len(arrived) > len(sent)
    return bool(arrived != payloads.decode(payloads.encode(sent)))  # else it is merely what storing left of it


def _what(function: Callable[..., Any], name: str) -> str:
    return f"The {'result' if name == RETURN else f'argument {name!r}'} of {name_of(function)}"


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)


def _annotated(function: Callable[..., Any]) -> Any:
    if type(function) is FunctionType:
        return function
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
