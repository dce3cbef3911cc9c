"""The ids and addresses by which a search finds a stored value, in one spelling however they were written."""

import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from pydantic_core import from_json

from celerybus.model.names import MAX_KEY, key_from

# Of one payload, nearest the top first.
MOST_TERMS = 200
MOST_VALUES = 5000
CUT = " cut"  # the term of a payload that has more, which no search can be spelt as

_WORDS = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")
_PHONE_WORDS = frozenset({"phone", "mobile", "tel", "telephone"})
_ID_WORDS = _PHONE_WORDS | {"id", "pk", "uuid", "guid", "sku", "slug", "handle", "username", "ref", "reference"}
_ID_WORDS |= {"number", "num", "nr", "no"}
_THINGS = frozenset({"order", "invoice", "payment", "shipment", "product", "customer", "user", "account", "ticket"})
_ADDRESS = re.compile(r"[\w.!#$%&*+^`{|}~-][\w.!#$%&'*+^`{|}~-]*@[\w-]+(?:\.[\w-]+)+")
_PHONE = re.compile(r"\+[\d ().-]{5,30}")
_LOCAL_PHONE = re.compile(r"(?!\d{4}-\d\d-\d\d$)\(?(?:\d[ ().-]{0,3}){7,15}")
_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8})" + r"-?([0-9a-f]{4})" * 3 + r"-?([0-9a-f]{12})\}?")
_LIKE_AN_ID = re.compile(r"(?!\d{4}-\d\d-\d\d(?!\d))(?=.*\d)#?[\w/:-]{1,100}")
_AFTER_A_HASH = re.compile(r"#\s*([\w-]+)")
_WITH_ITS_NAME = re.compile(r"""(\w+)["']?\s*[:=]\s*["']?([^"'\s,]+)""")
_TAGS_OF_COLLECTIONS = ("$tuple", "$set", "$frozenset")


class Term(NamedTuple):
    term: str
    field: str  # as in order.items[].sku


def spellings(text: str) -> set[str]:
    """`#1042` is 1042, `Ada <Ada@Example.com>` is ada@example.com, and `+1 (555) 010` is +1555010."""
    text = _visible(text).strip().casefold()
    if "@" in text and "://" not in text and (addresses := _ADDRESS.findall(text)):
        return {key_from(address) for address in addresses}
    if _PHONE.fullmatch(text):
        return {re.sub(r"[^+\d]", "", text)}
    if uuid := _UUID.fullmatch(text):
        return {"-".join(uuid.groups())}
    return {key_from(bare)} if (bare := text.lstrip("# ")) else set()


def of_query(text: str) -> set[str]:
    """What people paste comes with quotes, a full stop, a word before the #, its field's name, or as JSON."""
    bare = unquoted(text)
    named = [value for name, value in _WITH_ITS_NAME.findall(bare) if _last_word(name) == "id" and bare[:1] != "{"]
    found = {term for each in (text, bare, *named, *_AFTER_A_HASH.findall(text)) for term in spellings(each)}
    found |= _digits_of_phone(bare)
    return found | {each.term for each in of_stored(text)} - {CUT} if text.startswith("{") else found


def unquoted(text: str) -> str:
    return _visible(text).strip().strip("\"'`“”‘’<>()[],.;").removeprefix("mailto:").removeprefix("tel:")  # noqa: RUF001


def of_field(field: str, text: str | None, *, phone: bool = False) -> list[Term]:
    found = spellings(text or "") | (_digits_of_phone(text or "") if phone else set())
    return [Term(term, field) for term in sorted(found)]


def of_stored(stored: str | None, *, arguments: bool = False, whole: bool = False) -> list[Term]:
    """Of a payload. A run's own `arguments` are ids whatever their names. A secret is never looked into."""
    found: dict[Term, None] = {}
    with suppress(ValueError, TypeError):  # what cannot be read has none
        for number, (field, name, given) in enumerate(_values(from_json(stored or "null"))):
            if not whole and (number >= MOST_VALUES or len(found) > MOST_TERMS):
                return [*list(found)[: MOST_TERMS - 1], Term(CUT, "")]
            value = int(given) if type(given) is float and given.is_integer() else given
            if type(value) not in (str, int) or len(text := str(value)) > MAX_KEY:
                continue
            is_argument = arguments and field.removesuffix("[]") == name
            if is_argument or _names_an_id(name, field.endswith("[]")) or _speaks_for_itself(value):
                found |= dict.fromkeys(of_field(field, text, phone=_names_a_phone(name)))
    return list(found)


def _visible(text: str) -> str:
    """Mail clients add marks of direction, and some systems store an accent apart from its letter."""
    if text.isascii():
        return text
    return "".join(each for each in unicodedata.normalize("NFKC", text) if unicodedata.category(each) != "Cf")


def _digits_of_phone(text: str) -> set[str]:
    return {re.sub(r"\D", "", text)} if _LOCAL_PHONE.fullmatch(text) else set()


def _last_word(name: str) -> str:
    return "".join(_WORDS.findall(name)[-1:]).lower()


@lru_cache(maxsize=4096)
def _names_an_id(name: str, in_a_list: bool) -> bool:
    """`order`, `orderid` and a list of `orders` do. A number of `orders` does not."""
    thing = name.lower().removesuffix("s") if in_a_list else name.lower()
    return _last_word(name).removesuffix("s") in _ID_WORDS or thing.removesuffix("id") in _THINGS


@lru_cache(maxsize=4096)
def _names_a_phone(name: str) -> bool:
    return not _PHONE_WORDS.isdisjoint(word.lower() for word in _WORDS.findall(name))


def _speaks_for_itself(value: str | int) -> bool:
    """An address, a phone number, or one word with a digit. A plain number is an id only if its field says so."""
    return isinstance(value, str) and bool(
        ("@" in value and _ADDRESS.search(value)) or _LIKE_AN_ID.fullmatch(value) or _PHONE.fullmatch(value)
    )


def _values(whole: Any) -> Iterator[tuple[str, str, Any]]:
    """Each value, with its path and the name of its field. Lists come last, as they may be long."""
    fields = deque([("", "", whole)])
    items: deque[tuple[str, str, Any]] = deque()
    while fields or items:
        path, name, value = (fields or items).popleft()
        yield path, name, value
        if type(value) is list:
            items += zip(repeat(f"{path}[]"), repeat(name), value)
        elif type(value) is dict:
            fields += _fields(path, name, value)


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
    elif tag == "$decimal":
        return [(path, name, int(content))] if content.isdecimal() and len(content) < 40 else []
    else:
        return [(path, name, int(content, 16))] if tag == "$int" and len(content) < 40 else []
    fields = [
        (f"{path}.{key}".lstrip("."), key, item) if type(key) is str else (f"{path}[]", name, item)
        for key, item in pairs
    ]
    return fields + [
        (path, "id", key) for key, _ in pairs if path and (type(key) is not str or _speaks_for_itself(key))
    ]
