"""The ids and addresses by which a search finds a stored value, in one spelling however they were written."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json

from celerybus.model.names import MAX_KEY, key_from

# Of one payload, nearest the top first.
MOST_TERMS = 200
MOST_VALUES = 5000

_WORDS = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")
_ID_WORDS = frozenset(
    {"id", "pk", "uuid", "guid", "sku", "slug", "handle", "username", "number", "no", "ref", "reference", "phone"}
)
_ADDRESS = re.compile(r"[\w.!#$%&*+^`{|}~-][\w.!#$%&'*+^`{|}~-]*@[\w-]+(?:\.[\w-]+)+")
_PHONE = re.compile(r"\+[\d ().-]{5,30}")
_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8})" + r"-?([0-9a-f]{4})" * 3 + r"-?([0-9a-f]{12})\}?")
_LIKE_AN_ID = re.compile(r"(?!\d{4}-\d\d-\d\d)(?=.*\d)#?[\w/:-]{1,100}")
_AFTER_A_HASH = re.compile(r"#\s*([\w-]+)")
_TAGS_OF_COLLECTIONS = ("$tuple", "$set", "$frozenset")


class Term(NamedTuple):
    term: str
    field: str  # as in order.items[].sku


def spellings(text: str) -> set[str]:
    """`#1042` is 1042, `Ada <Ada@Example.com>` is ada@example.com, and `+1 (555) 010` is +1555010."""
    text = text.strip().casefold()
    if "@" in text and "://" not in text and (addresses := _ADDRESS.findall(text)):
        return {key_from(address) for address in addresses}
    if _PHONE.fullmatch(text):
        return {re.sub(r"[^+\d]", "", text)}
    if uuid := _UUID.fullmatch(text):
        return {"-".join(uuid.groups())}
    return {key_from(bare)} if (bare := text.lstrip("# ")) else set()


def of_query(text: str) -> set[str]:
    """What people paste comes with quotes, a full stop, a word before the #, or as a piece of JSON."""
    bare = text.strip().strip("\"'`“”‘’<>()[],.;").removeprefix("mailto:").removeprefix("tel:")  # noqa: RUF001
    found = {term for each in (text, bare, *_AFTER_A_HASH.findall(text)) for term in spellings(each)}
    return found | {each.term for each in of_stored(text)} if text.startswith("{") else found


def of_field(field: str, text: str | None) -> list[Term]:
    return [Term(term, field) for term in sorted(spellings(text or ""))]


def of_stored(stored: str | None, *, arguments: bool = False) -> list[Term]:
    """Of a payload. A run's own `arguments` are ids whatever their names. A secret is never looked into."""
    found: dict[Term, None] = {}
    with suppress(ValueError, TypeError):  # what cannot be read has none
        for field, name, value in _values(from_json(stored or "null")):
            text = str(value)
            named = _names_an_id(name) or (arguments and field.removesuffix("[]") == name)
            if len(text) <= MAX_KEY and (named or _speaks_for_itself(value)):
                found |= dict.fromkeys(of_field(field, text))
                if len(found) >= MOST_TERMS:
                    break
    return list(found)[:MOST_TERMS]


@lru_cache(maxsize=4096)
def _names_an_id(name: str) -> bool:
    last = "".join(_WORDS.findall(name)[-1:]).lower()
    return last.removesuffix("s") in _ID_WORDS


def _speaks_for_itself(value: str | int) -> bool:
    """An address, a phone number, or one word with a digit. A plain number is an id only if its field says so."""
    return isinstance(value, str) and bool(
        ("@" in value and _ADDRESS.search(value)) or _LIKE_AN_ID.fullmatch(value) or _PHONE.fullmatch(value)
    )


def _values(whole: Any) -> Iterator[tuple[str, str, str | int]]:
    """Each text and integer, with its path and the name of its field. Lists come last, as they may be long."""
    fields = deque([("", "", whole)])
    items: deque[tuple[str, str, Any]] = deque()
    for _ in range(MOST_VALUES):
        if not (fields or items):
            return
        path, name, value = (fields or items).popleft()
        if type(value) in (str, int):
            yield path, name, value
        elif type(value) is list:
            items += [(f"{path}[]", name, item) for item in value[:MOST_TERMS]]
        elif type(value) is dict:
            fields += _fields(path, name, value)[:MOST_VALUES]


def _fields(path: str, name: str, value: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Sees through the tags of `payloads`. A mapping's keys may be ids too, as in {"ord_1": ...}."""
    tag = next(iter(value), "")
    content: Any = value.get(tag)
    if not tag.startswith("$"):
        pairs = list(value.items())
    elif tag == "$dict":
        pairs = [(key, item) for key, item in content]
    elif tag in _TAGS_OF_COLLECTIONS or tag == "$uuid":
        return [(path, name, content)]
    else:
        return [(path, name, int(content, 16))] if tag == "$int" and len(content) < 40 else []
    fields = [
        (f"{path}.{key}".lstrip("."), key, item) if type(key) is str else (f"{path}[]", name, item)
        for key, item in pairs
    ]
    return fields + [
        (path, "id", key) for key, _ in pairs if path and (type(key) is not str or _speaks_for_itself(key))
    ]
