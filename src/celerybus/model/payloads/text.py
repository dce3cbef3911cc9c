"""Values as stored text: JSON, with a tag such as {"$decimal": "1.10"} on whatever JSON would change."""

import math
import re
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import from_json, to_json, to_jsonable_python

from celerybus.model.errors import BusError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 50
MASK = "**********"

_SURROGATE = re.compile("[\ud800-\udfff]")
SECRETS = (SecretStr, SecretBytes, Secret)
_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def encode(value: object, what: str = "The payload", *, limit: int = MAX_BYTES, exact: bool = False) -> str:
    """An enum, a model, a path and the like are stored as plain values, or refused if the text must be `exact`."""
    try:
        text = to_json(value if _is_flat(value) else _Tagger(limit, exact).tag(value, 0))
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


def _is_flat(value: object) -> bool:
    """Whether it is the usual payload, a few ids and numbers, which needs no tags."""
    if type(value) is not dict or len(value) > 100:
        return False
    for key, item in value.items():
        if type(key) is not str or not key.isascii() or "$" in key:
            return False
        if type(item) is str:
            if len(item) > 1000 or not item.isascii():
                return False
        elif not (item is None or type(item) is bool or (type(item) is int and item.bit_length() < 64)):
            return False
    return True


class _Unstorable(Exception):
    pass


class _TooLarge(Exception):
    pass


class _Tagger:
    """Stops as soon as the value is sure to be too large, however large it is."""

    __slots__ = ("exact", "room")

    def __init__(self, room: int, exact: bool) -> None:
        self.room, self.exact = room, exact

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
        if kind is dict or isinstance(value, Mapping | list | tuple | set | frozenset):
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
                pass  # it may be a date or bytes as well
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
        if isinstance(value, SECRETS):
            inner = self.tag(value.get_secret_value(), depth)
            return {"$secret": {"$generic": inner} if isinstance(value, Secret) else inner}
        plain = _plain(value)
        if self.exact and plain != value:
            raise _Unstorable(
                f"holds a {type(value).__name__}, which would arrive as a {type(plain).__name__}. "
                "Convert it, or declare the event's model"
            )
        return self.tag(plain, depth)


def _plain(value: Any) -> object:
    """What a model would read the value from."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, IPv4Address | IPv6Address | IPv4Network | IPv6Network):  # unknown to early pydantic 2.12
        return str(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    with suppress(ValueError, TypeError):
        if isinstance(value, BaseModel):
            return value.model_dump(round_trip=True, by_alias=False, warnings=False)
        if not isinstance(value, Iterator):  # which may never end
            return to_jsonable_python(value)
    raise _Unstorable(f"holds a {type(value).__name__}, which cannot be stored")


def _secret(value: Any) -> Any:
    if isinstance(value, Secret):
        return value
    return SecretBytes(value) if isinstance(value, bytes) else SecretStr(value)


_READERS: dict[str, Callable[[Any], object]] = {
    **_COLLECTIONS,
    "$bytes": b64decode,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$decimal": Decimal,
    "$dict": dict,
    "$float": float,
    "$generic": Secret,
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
        yield _untag(value).get_secret_value()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _secrets(item)
