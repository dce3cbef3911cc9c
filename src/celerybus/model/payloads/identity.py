"""Recognizes a value again after a deploy has changed its model in a compatible way.

No single digest can: `Pay(id=1)` must equal `Pay(id=1, currency="EUR")` while that is the default, and each must
still equal itself once the default is another. So a value has several, and one in common makes a match.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import MISSING, fields
from datetime import MAXYEAR, UTC, datetime
from decimal import Decimal
from functools import lru_cache
from itertools import chain, combinations, islice
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from celerybus.model.names import digest
from celerybus.model.payloads.parts import parts_of, records_beside
from celerybus.model.payloads.text import decode, encode

_MOST_FORMS = 300
_MOST_BYTES = 8 * 1024 * 1024  # of all the earlier forms of one value
_TIMESTAMPS = (1e9, 1e10)  # a float in this range is taken for a reading of `time.time()`
_MOST_DIGITS = 100

Field = tuple[type, str]


def as_given(value: object, *, keep_made: bool) -> object:
    """Without the fields that were left out. `keep_made` keeps an id or a time that a factory made."""
    return _reduced(value, lambda *field: _is_left_out(*field) and (not keep_made or _is_default(*field)))


def defaults_in(value: object) -> dict[str, tuple[Any, bool]]:
    """For each "Model.field" that has its default somewhere in the value: that, and whether it is always spelt out."""
    found: dict[str, tuple[Any, bool]] = {}
    for record, stored in records_beside(value, decode(encode(value))):
        for name in stored:
            if _is_default(record, name):
                label = f"{type(record).__name__}.{name}"
                found[label] = (stored[name], not _is_left_out(record, name) and found.get(label, (None, True))[1])
    return found


def without_defaults(value: object) -> object:
    return _reduced(value, _is_default)


def in_full(value: object) -> object:
    return _canonical(decode(encode(value)))


def timeless(plain: object) -> object:
    """A decoded value without its moments, which are others when a replay makes it again."""
    if isinstance(plain, dict):
        return {key: timeless(item) for key, item in plain.items()}
    if isinstance(plain, list | tuple):
        return [timeless(item) for item in plain]
    is_timestamp = isinstance(plain, float) and _TIMESTAMPS[0] < plain < _TIMESTAMPS[1]
    return None if is_timestamp or isinstance(plain, datetime) else plain


def likenesses(text: str) -> list[str]:
    """Digests of a stored text: of all of it, and of all but its moments."""
    plain = _canonical(decode(text))
    return [digest(encode(form, limit=_MOST_BYTES)) for form in (plain, timeless(plain))]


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
        yield (form := _lacking(value, decode(text), set(added)))
        if '"$decimal"' in text:
            yield _with_integers(form)


def _with_integers(plain: Any) -> Any:
    """As it was before a deploy widened its integers to decimals."""
    if isinstance(plain, dict):
        return {key: _with_integers(item) for key, item in plain.items()}
    if isinstance(plain, list | tuple):
        return type(plain)(map(_with_integers, plain))
    return whole if isinstance(plain, Decimal) and type(whole := _number(plain)) is int else plain


def _lacking(value: object, plain: Any, added: Collection[Field]) -> Any:
    for record, stored in records_beside(value, plain):
        for name in list(stored):
            if (type(record), name) in added and (_is_left_out(record, name) or _is_default(record, name)):
                del stored[name]
    return plain


def _reduced(value: object, omit: Callable[[Any, str], bool]) -> object:
    plain = decode(encode(value))
    for record, stored in records_beside(value, plain):
        for name in [name for name in stored if omit(record, name)]:
            del stored[name]
        stored[""] = type(record).__name__  # the members of a union may differ in nothing but their defaults
    return _canonical(plain)


def _is_left_out(record: Any, name: str) -> bool:
    field = _optional_fields(type(record)).get(name)  # type: ignore[arg-type]
    if field is None or (isinstance(record, BaseModel) and name in record.model_fields_set):
        return False
    value = getattr(record, name)
    if _is_default(record, name) or _is_made_anew(field, value):
        return True
    # A list may have been appended to, which marks nothing as set. A dataclass does not remember what it was given.
    return isinstance(record, BaseModel) and parts_of(value) is None and not isinstance(value, set)


def _is_default(record: Any, name: str) -> bool:
    field = _optional_fields(type(record)).get(name)  # type: ignore[arg-type]
    if field is None or _is_made_anew(field, value := getattr(record, name)):
        return False
    others = dict(parts_of(record) or {}) if _takes_other_fields(field) else None
    return bool(value == field.get_default(call_default_factory=True, validated_data=others))


def _is_made_anew(field: FieldInfo, value: object) -> bool:
    """Whether its factory makes something of its own each time, and not merely an empty list or a model's defaults."""
    factory: Any = field.default_factory
    if factory is None or _takes_other_fields(field):
        return False
    if not isinstance(factory, type) and parts_of(value) is None and not isinstance(value, set | frozenset):
        return True  # it is not called to find out, since it may hand out numbers from a sequence
    return bool(factory() != factory())


@lru_cache(maxsize=4096)
def _takes_other_fields(field: FieldInfo) -> bool:
    return bool(field.default_factory_takes_validated_data)  # which inspects the factory's signature each time


@lru_cache(maxsize=1024)
def _optional_fields(kind: Any) -> dict[str, FieldInfo]:
    declared = kind.model_fields if issubclass(kind, BaseModel) else {each.name: _info(each) for each in fields(kind)}
    return {name: field for name, field in declared.items() if not field.is_required()}


def _info(field: Any) -> FieldInfo:
    """A dataclass's field, as pydantic would describe it."""
    if field.default_factory is not MISSING:
        return FieldInfo(default_factory=field.default_factory)
    if isinstance(field.default, FieldInfo):
        return field.default
    return FieldInfo() if field.default is MISSING else FieldInfo(default=field.default)


def _canonical(value: Any) -> object:
    """Equal values give equal text, however they were built."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_canonical, value))
    if isinstance(value, Decimal):
        return _number(value)
    if isinstance(value, datetime) and value.utcoffset() is not None and 1 < value.year < MAXYEAR:
        return value.astimezone(UTC)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _number(value: Decimal) -> object:
    """The integer or the float that is written the same, if there is one."""
    if not value.is_finite():
        return value
    if value.adjusted() < _MOST_DIGITS and value == value.to_integral_value():
        return int(value)
    if Decimal(repr(float(value))) == value:
        return float(value)
    sign, digits, exponent = value.as_tuple()
    kept = len(bytes(digits).rstrip(b"\0"))
    return Decimal((sign, digits[:kept], int(exponent) + len(digits) - kept))
