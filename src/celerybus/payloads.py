"""Values as stored text: JSON, with a tag such as {"$decimal": "1.10"} on whatever JSON would change."""

import math
import re
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from celerybus.errors import BusError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 50
MASK = "**********"

_SURROGATE = re.compile("[\ud800-\udfff]")
_SECRETS = (SecretStr, SecretBytes, Secret)
_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def encode(value: object, what: str = "The payload", *, limit: int = MAX_BYTES) -> str:
    try:
        text = to_json(_Tagger(limit).tag(value, 0))
        if len(text) > limit:
            raise _TooLarge
    except _TooLarge:
        raise BusError(f"{what} is larger than the limit of {limit:,} bytes. Pass an id instead.") from None
    except _Unstorable as problem:
        raise BusError(f"{what} {problem}.") from None
    return text.decode()


def decode(text: str) -> Any:
    value = from_json(text)
    return _untag(value) if '"$' in text else value


def masked(text: str) -> str:
    """The stored text with every secret's value replaced by asterisks."""
    return to_json(_mask(from_json(text))).decode() if '"$secret"' in text else text


def secrets_in(text: str) -> list[str]:
    """The secrets in a stored text, so that they can be kept out of errors."""
    found = _secrets(from_json(text)) if '"$secret"' in text else ()
    return [secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret) for secret in found]


class _Unstorable(Exception):
    pass


class _TooLarge(Exception):
    pass


class _Tagger:
    """Stops as soon as the value is sure to be too large, however large it is."""

    __slots__ = ("room",)

    def __init__(self, room: int) -> None:
        self.room = room

    def tag(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.room -= len(value) + 1 if kind is str or kind is bytes else 1
        if self.room < 0:
            raise _TooLarge
        if kind is str:
            if value.isascii() or not _SURROGATE.search(value):
                return value
            return {"$text": b64encode(value.encode(errors="surrogatepass")).decode()}
        if kind is int:
            return value if value.bit_length() < 64 else {"$int": hex(value)}
        if value is None or kind is bool:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind is dict or isinstance(value, Mapping | list | tuple | set | frozenset | deque):
            if depth >= MAX_DEPTH:
                raise _Unstorable(f"is nested more than {MAX_DEPTH} levels deep, or holds itself")
            return self._collection(value, depth + 1)
        return self._object(value, depth)

    def _collection(self, value: Any, depth: int) -> Any:
        if type(value) is dict or isinstance(value, Mapping):
            for key in value:
                if type(key) is not str or not key.isascii() or key[:1] == "$":
                    return {"$dict": [[self.tag(k, depth), self.tag(v, depth)] for k, v in value.items()]}
            return {key: self.tag(item, depth) for key, item in value.items()}
        items = [self.tag(item, depth) for item in value]
        if isinstance(value, set | frozenset):
            items.sort(key=repr)  # equal values give equal text, whatever the hash seed
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {tag: items}
        return items

    def _object(self, value: Any, depth: int) -> Any:
        match value:
            case Enum():
                return self.tag(value.value, depth)
            case Decimal():
                return {"$decimal": str(value)}
            case UUID():
                return {"$uuid": str(value)}
            case datetime(tzinfo=ZoneInfo(key=str(zone))):
                return {"$zoned": [value.replace(tzinfo=None).isoformat(), zone, value.fold]}
            case datetime():
                return {"$datetime": value.isoformat()}
            case date():
                return {"$date": value.isoformat()}
            case time():
                return {"$time": value.isoformat()}
            case timedelta():
                return {"$timedelta": [value.days, value.seconds, value.microseconds]}
            case bytes() | bytearray() | memoryview():
                return {"$bytes": b64encode(value).decode()}
            case BaseModel():
                return self.tag(value.model_dump(round_trip=True, by_alias=False, warnings=False), depth)
        if isinstance(value, _SECRETS):
            return {"$secret": self.tag(value.get_secret_value(), depth)}
        if is_dataclass(value) and not isinstance(value, type):
            return self.tag({field.name: getattr(value, field.name) for field in fields(value)}, depth)
        try:
            # URLs, paths, addresses and the like are stored as the text that a model reads them from.
            return self.tag(to_jsonable_python(value), depth)
        except PydanticSerializationError:
            raise _Unstorable(f"holds a {type(value).__name__}, which cannot be stored") from None


def _secret(value: Any) -> object:
    if isinstance(value, str):
        return SecretStr(value)
    return SecretBytes(value) if isinstance(value, bytes) else Secret[Any](value)


_READERS: dict[str, Callable[[Any], object]] = {
    **_COLLECTIONS,
    "$bytes": b64decode,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$decimal": Decimal,
    "$dict": dict,
    "$float": float,
    "$int": lambda digits: int(digits, 16),
    "$secret": _secret,
    "$text": lambda text: b64decode(text).decode(errors="surrogatepass"),
    "$time": time.fromisoformat,
    "$timedelta": lambda parts: timedelta(*parts),
    "$uuid": UUID,
    "$zoned": lambda parts: datetime.fromisoformat(parts[0]).replace(tzinfo=ZoneInfo(parts[1]), fold=parts[2]),
}


def _untag(value: Any) -> Any:
    if type(value) is list:
        return [_untag(item) for item in value]
    if type(value) is not dict:
        return value
    if len(value) == 1 and (tag := next(iter(value))) in _READERS:
        return _READERS[tag](_untag(value[tag]))
    return {key: _untag(item) for key, item in value.items()}


def _mask(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: MASK if key == "$secret" else _mask(item) for key, item in value.items()}
    return [_mask(item) for item in value] if isinstance(value, list) else value


def _secrets(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and "$secret" in value:
        yield _untag(value["$secret"])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _secrets(item)
