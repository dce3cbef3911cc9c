"""Sets that a workflow can loop over: Python orders a set of strings differently in each process."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any
from uuid import UUID

from celerybus.model import payloads
from celerybus.model.payloads.parts import is_record, parts_of

_SAME_HASH_EVERYWHERE = (int, float, bool, Decimal, UUID)
_OPERATIONS = "__and__ __or__ __sub__ __xor__ __rand__ __ror__ __rsub__ __rxor__"
_METHODS = "copy difference intersection symmetric_difference union"


def with_sorted_sets(value: Any) -> Any:
    """Changes a value that was just read, and that nobody else holds yet."""
    if type(value) in _SORTED:
        is_steady = all(type(item) in _SAME_HASH_EVERYWHERE for item in value)
        return value if is_steady else _SORTED[type(value)](value)
    parts = parts_of(value) or {}
    changed = {name: new for name, part in parts.items() if (new := with_sorted_sets(part)) is not part}
    if changed and isinstance(value, tuple):
        return getattr(value, "_make", tuple)({**parts, **changed}.values())
    for name, part in changed.items():
        if is_record(value):
            object.__setattr__(value, name, part)  # it may be frozen
        else:
            value[name] = part
    return value


class _InOrder:
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_order))  # type: ignore[misc]

    def __repr__(self) -> str:
        return repr(set(self) if isinstance(self, set) else frozenset(self))


class SortedSet(_InOrder, set[Any]):
    def pop(self) -> Any:
        first = next(iter(self), None)
        self.remove(first)
        return first


class SortedFrozenSet(_InOrder, frozenset[Any]):
    pass


def _order(item: object) -> str:
    try:
        return item if isinstance(item, str) else payloads.encode(item)
    except Exception:
        return repr(item)  # the workflow has added something that cannot be stored


def _keeping_order(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *others: object) -> Any:
        result = operation(self, *others)
        return result if result is NotImplemented else type(self)(result)

    return method


_SORTED: dict[type, type] = {set: SortedSet, frozenset: SortedFrozenSet}
for _plain, _sorted in _SORTED.items():
    for _name in (*_OPERATIONS.split(), *_METHODS.split()):
        setattr(_sorted, _name, _keeping_order(getattr(_plain, _name)))
