"""Recognizes a value again after a deploy has changed its model in a compatible way.

No single digest can: `Pay(id=1)` must equal `Pay(id=1, currency="EUR")` while that is the default, and each must
still equal itself once the default is another. So a value has several, and one in common makes a match.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import MISSING, fields
from datetime import MAXYEAR, UTC, date, datetime
from decimal import Decimal
from itertools import chain, combinations, islice
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from celerybus.model.payloads.parts import parts_of, records_beside
from celerybus.model.payloads.text import decode, encode

_MOST_FORMS = 300
_MOST_BYTES = 8 * 1024 * 1024  # of all the earlier forms of one value

Field = tuple[type, str]


def as_given(value: object, *, keep_made: bool) -> object:
    """Without the fields that were left out. `keep_made` keeps an id that a factory made, but not a time."""

    def omit(record: Any, name: str) -> bool:
        if not _is_left_out(record, name):
            return False
        return not keep_made or _is_default(record, name) or isinstance(getattr(record, name), date | float)

    return _reduced(value, omit)


def without_defaults(value: object) -> object:
    return _reduced(value, _is_default)


def in_full(value: object) -> object:
    return _canonical(decode(encode(value)))


def earlier_forms(value: object) -> Iterator[Any]:
    """The value as it was decoded before its models gained fields that have defaults, the likeliest first."""
    text = encode(value)
    optional: dict[Field, None] = {}
    for record, plain in records_beside(value, decode(text)):
        for name in plain:
            if _is_left_out(record, name) or _is_default(record, name):
                optional[type(record), name] = None
    last_first = list(reversed(optional))
    tails = (last_first[:size] for size in range(len(optional) + 1))
    any_few = (few for size in range(1, len(optional)) for few in combinations(last_first, size))
    for added in islice(chain(tails, any_few), min(_MOST_FORMS, _MOST_BYTES // len(text))):
        yield _lacking(value, decode(text), added)


def _lacking(value: object, plain: Any, added: Collection[Field]) -> Any:
    for record, stored in records_beside(value, plain):
        for kind, name in added:
            if kind is type(record) and (_is_left_out(record, name) or _is_default(record, name)):
                stored.pop(name, None)
    return plain


def _reduced(value: object, omit: Callable[[Any, str], bool]) -> object:
    plain = decode(encode(value))
    for record, stored in records_beside(value, plain):
        for name in [name for name in stored if omit(record, name)]:
            del stored[name]
        stored[""] = type(record).__name__  # the members of a union may differ in nothing but their defaults
    return _canonical(plain)


def _is_left_out(record: Any, name: str) -> bool:
    if isinstance(record, BaseModel):
        return name in type(record).model_fields and name not in record.model_fields_set
    field = _declared(record, name)  # a dataclass does not remember what it was given
    return field is not None and (_is_default(record, name) or _is_made_anew(field))


def _is_default(record: Any, name: str) -> bool:
    field = _declared(record, name)
    if field is None or field.is_required() or _is_made_anew(field, record):
        return False
    return bool(getattr(record, name) == _default(field, record))


def _is_made_anew(field: FieldInfo, record: object = None) -> bool:
    """Whether its factory makes something of its own each time, and not merely an empty list or a model's defaults."""
    if field.default_factory is None or field.default_factory_takes_validated_data:
        return False
    made = _default(field, record)
    return bool(made) and (parts_of(made) is None or made != _default(field, record))


def _default(field: FieldInfo, record: object) -> Any:
    return field.get_default(call_default_factory=True, validated_data=dict(parts_of(record) or {}))


def _declared(record: Any, name: str) -> FieldInfo | None:
    if isinstance(record, BaseModel):
        return type(record).model_fields.get(name)
    for field in fields(record):
        if field.name == name and field.default_factory is not MISSING:
            return FieldInfo(default_factory=field.default_factory)
        if field.name == name and field.default is not MISSING:
            return field.default if isinstance(field.default, FieldInfo) else FieldInfo(default=field.default)
    return None


def _canonical(value: Any) -> object:
    """Equal values give equal text, however they were built."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_canonical, value))
    if isinstance(value, Decimal) and value.is_finite():
        sign, digits, exponent = value.as_tuple()
        kept = len(bytes(digits).rstrip(b"\0"))
        return Decimal((sign, digits[:kept], int(exponent) + len(digits) - kept)) if kept else Decimal(0)
    if isinstance(value, datetime) and value.utcoffset() is not None and 1 < value.year < MAXYEAR:
        return value.astimezone(UTC)
    return int(value) if isinstance(value, float) and value.is_integer() else value
