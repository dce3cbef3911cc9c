"""The rules for names, patterns and keys, and the making of ids."""

import hashlib
import random
import re
import time
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

from celerybus.model import forks
from celerybus.model.errors import BusError

MAX_NAME = 200
MAX_KEY = 500

_WORD = r"[\w:/-]+"
_NARROW = "(?!.*[^\0-\uffff])"  # with four-byte letters, the longest name and key would not fit PostgreSQL's index
_NAME = re.compile(rf"{_NARROW}{_WORD}(\.{_WORD})*")
_PATTERN = re.compile(rf"({_WORD}|\*)(\.({_WORD}|\*))*")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")

Key = str | int | UUID


def _shown(value: object) -> str:
    return f"{value!r:.80}"


def _text(value: object) -> str:
    """`str()` of an enum's member is its name in the code, not its value."""
    return str(value.value if type(value) is not str and isinstance(value, Enum) else value)


def checked_name(value: object, what: str) -> str:
    if not isinstance(value, str) or len(value) > MAX_NAME or not _NAME.fullmatch(value):
        raise BusError(
            f"{_shown(value)} is not a valid {what} name: use words of letters, digits, '_' and '-', "
            f"joined by dots, at most {MAX_NAME} characters in all."
        )
    return _text(value)


def checked_pattern(value: object) -> str:
    if not isinstance(value, str) or len(value) > MAX_NAME or not _PATTERN.fullmatch(value):
        raise BusError(
            f"{_shown(value)} is not a valid event name or pattern: "
            "use a name such as 'order.placed', or '*' for whole words, as in 'order.*'."
        )
    return _text(value)


def is_wildcard(pattern: str) -> bool:
    return "*" in pattern


def specificity(pattern: str) -> tuple[bool, int]:
    return not is_wildcard(pattern), len(pattern)


@lru_cache(maxsize=65_536)
def matches(pattern: str, name: str) -> bool:
    """A `*` stands for one word or more."""
    return re.fullmatch(re.escape(pattern).replace(r"\*", ".+"), name) is not None


def checked_key(value: object, what: str) -> str:
    """Ids are equal whether they are given as text, an integer or a UUID."""
    if isinstance(value, bool) or not isinstance(value, Key):
        raise BusError(f"{what} must be a string, an integer or a UUID, not {type(value).__name__}.")
    text = _text(value)
    if not 0 < len(text) <= MAX_KEY:
        raise BusError(f"{what} must have 1 to {MAX_KEY} characters, not {len(text)}.")
    if _UNSTORABLE.search(text):
        raise BusError(f"{what} must not hold a NUL character or a lone surrogate.")
    return text


def key_from(value: object) -> str:
    """Any value as a key that an index can hold."""
    text = hex(value) if type(value) is int and value.bit_length() > 4096 else _text(value)  # str() refuses those
    return text if len(text) <= MAX_NAME and not _UNSTORABLE.search(text) else digest(text)


def references_in(fields: Mapping[Any, Any]) -> list[str]:
    """The values of a payload's `id` and `*_id` fields."""
    found = []
    for name, value in fields.items():
        if name == "id" or (type(name) is str and name.endswith(("_id", "Id"))):
            if type(value) is str and len(value) <= MAX_NAME and value.isprintable():
                found.append(value)
            elif _is_id(value):
                found.append(key_from(value))
    return list(set(found)) if len(found) > 1 else found


def _is_id(value: object) -> bool:
    return isinstance(value, str | UUID) or (type(value) is int and value.bit_length() <= 128)


def storable(text: str) -> str:
    """The text with what a database column cannot hold replaced."""
    return _UNSTORABLE.sub("\ufffd", text)


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


_ids = random.Random()  # our own, which no application seeds; asking the kernel each time is slow
forks.in_child(_ids.seed)


def new_id(prefix: str) -> str:
    # Time comes first so that the id's index grows at its end. Nothing relies on this order.
    return f"{prefix}_{time.time_ns() // 1000:013x}{_ids.getrandbits(64):016x}"
