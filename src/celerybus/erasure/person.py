"""The ids and addresses of the person to erase, and whether a text has one of them."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from celerybus.erasure.readings import plain, readings
from celerybus.erasure.values import values_in
from celerybus.model.errors import BusError
from celerybus.model.names import checked_key, digest
from celerybus.store.terms import unquoted

MOST_TERMS = 100
_FEWEST_DIGITS = 7  # a shorter number is as likely to be a price, or the id of something else

_MAILBOX = re.compile(r'(?:(?:"[^"]*"\s*|[^@<>"]*)<)?([^\s@<>,;:"]+)@([\w-]+(?:\.[\w-]+)*)>?')
_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8})" + r"-?([0-9a-f]{4})" * 3 + r"-?([0-9a-f]{12})\}?", re.IGNORECASE)
_FIELD = re.compile(r"([A-Za-z][\w.-]*) ?= ?(.*)")
_PADDED_BASE64 = re.compile(r"(?=.*[A-Z])(?!.*(?:_id|Id|ID)=)[\w-]+==?")  # an id, not a field with no value
_NUMBER = re.compile(r"\+?[\d ().-]+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_IN_ANY_RECORD = frozenset({"null", "none", "true", "false", "erased", "undefined", "unknown"})


class _Term(NamedTuple):
    spelling: str  # the same however it was typed
    clue: str  # in lower case: a text without it cannot match, which is quick to see
    pattern: re.Pattern[str]
    field_clue: str = ""  # of one that was given with its field


class Person:
    def __init__(self, given: Sequence[object]) -> None:
        """No message quotes what was given, since errors are logged and stored."""
        if not 0 < len(given) <= MOST_TERMS:
            raise BusError(f"erase takes 1 to {MOST_TERMS} ids and addresses of one person, not {len(given)}.")
        self._terms = [
            _term(each, f"Id or address {number} of {len(given)}" if given[1:] else "The id or address")
            for number, each in enumerate(given, 1)
        ]
        self._in_any_case = [re.compile(term.pattern.pattern, re.IGNORECASE) for term in self._terms]

    def is_in(self, *stored: str | None) -> bool:
        """In any of them."""
        for text in readings("\n".join(filter(None, stored))):
            folded = text.casefold()
            for _, clue, pattern, field_clue in self._terms:
                if clue not in folded or field_clue not in folded:
                    continue
                if pattern.search(folded if pattern.flags & re.IGNORECASE else text):
                    return True
                if field_clue and any(
                    pattern.fullmatch(value.spelt_out) for each in stored for value in values_in("", each)
                ):
                    return True
        return False

    def may_be(self, search_term: str) -> bool:
        """The search index has everything in lower case."""
        return any(pattern.search(search_term) for pattern in self._in_any_case) or self.is_in(search_term)

    def marks_for(self, record_id: str) -> set[str]:
        """Digests that only these ids and addresses lead to, and that differ from record to record."""
        return {digest(record_id, term.spelling) for term in self._terms}


def _term(given: object, what: str) -> _Term:
    typed = plain(checked_key(given, what))
    text = unquoted("".join(each for each in typed if unicodedata.category(each) != "Cf")).lstrip("#").strip()
    if uuid := _UUID.fullmatch(text):
        parts = [part.lower() for part in uuid.groups()]
        return _in_any_case("-".join(parts), parts[0], rf"(?<![0-9a-f]){'-?'.join(parts)}(?![0-9a-f])")
    is_bracketed = typed.strip().endswith(">")  # which is how to give an address that has a "="
    if (field := _FIELD.fullmatch(text)) and not is_bracketed and not _PADDED_BASE64.fullmatch(text):
        return _in_field(field[1], field[2].strip("\"'"), what)
    if "@" in text and "://" not in text and not re.fullmatch(r"@\w{3,}", text):
        if mailbox := _MAILBOX.fullmatch(text.casefold()) or _MAILBOX.fullmatch(typed.strip().casefold()):
            return _address(*mailbox.groups())
        raise BusError(f"{what} is not one whole address. Give each by itself, as in ada@example.com.")
    if "," in text or ";" in text or len(text.splitlines()) > 1:
        raise BusError(f"{what} looks like a list. Give each id and address by itself.")
    if _NUMBER.fullmatch(text):
        return _number(text, what)
    return _word(text, what)


def _in_any_case(spelling: str, clue: str, pattern: str) -> _Term:
    return _Term(spelling, clue, re.compile(pattern, re.IGNORECASE))


def _address(name: str, domain: str) -> _Term:
    """Not the end of `mary.ada@` or `o'ada@`, though it may follow Python's `b'`. Not the start of a longer domain."""
    domains = {domain}
    with suppress(UnicodeError):
        domains |= {domain.encode("idna").decode(), domain.encode("idna").decode("idna")}
    before, after = r"(?<![\w+-])(?<!\w\.)(?<![^\Wb]')(?<!\wb')", r"(?![^\W_]|[\w-]*\.[^\W_])"
    pattern = f"{before}{re.escape(name)}@(?:{'|'.join(map(re.escape, domains))}){after}"
    return _in_any_case(f"{name}@{min(domains)}", f"{name}@", pattern)


def _in_field(field: str, value: str, what: str) -> _Term:
    if _UUID.fullmatch(value):
        return _term(value, what)  # nothing else has it, and it has several spellings
    if not value or value.lower() in _IN_ANY_RECORD:
        raise BusError(f"{what} has a field and no value. Give both, as in customer_id=42.")
    if not re.fullmatch(r"[\w.-]+", value):
        raise BusError(
            f"{what} has a field before something that is not one plain id. Give an address, a phone number or "
            "a name by itself, and an address that has a '=' between < and >."
        )
    if field.lower() in ("id", "pk", "key"):
        raise BusError(f"{what} has a field that anything may have. Name one such as customer_id.")
    words = re.sub("(?<=[a-z])(?=[A-Z])|[.-]", "_", field).lower().removesuffix("_id").split("_")
    name = "_?".join(words) + "(?:_?id)?"  # customerId and customer too
    whole = rf"""(?:["']{re.escape(value)}\s*["']|{re.escape(value)}(?![\w@-]|[.:]\w))"""
    pattern = rf"""(?<!\w)(?i:{name})["']?\s*[:=]\s*{whole}"""
    return _Term(f"{'_'.join(words)}={value}", value.casefold(), re.compile(pattern), words[0])


def _number(text: str, what: str) -> _Term:
    digits = re.sub(r"\D", "", text)
    if len(digits) < _FEWEST_DIGITS or _DATE.fullmatch(text):
        raise BusError(
            f"{what} is a short number or a date, which other people's records hold too. "
            "Give it with its field, as in customer_id=42."
        )
    # A phone number is stored with all kinds of spacing.
    body, clue = (digits, digits) if text == digits else ("(?:00)?" + "[ ().-]{0,3}".join(digits), "")
    return _Term(digits, clue, re.compile(rf"(?<!\w)(?<!\d\.){body}(?!\w|\.\d)"))


def _word(text: str, what: str) -> _Term:
    """Ids that differ in case may be two people's. A name, which has a space, matches in any case."""
    has_digit = any(each.isdigit() for each in text)
    is_short = len(text) < 3 or sum(each.isalnum() for each in text) < (2 if has_digit else 4)
    if is_short or text.lower() in _IN_ANY_RECORD:
        raise BusError(f"{what} is empty, or so short or common that other people's records would match it.")
    # A mark that the id itself has does not end it: c-7 is no part of c-7-1, though c_7 is of welcome-c_7.
    marks = re.escape("".join(each for each in "-.:/" if each in text) + ("" if has_digit else _joiners_of(text)))
    before, after = (rf"(?<!\w[{marks}])", rf"(?![{marks}]\w)") if marks else ("", "")
    if not has_digit:
        after += r'(?!(?:\+[\w.-]*)?@|":)'  # neither the name in somebody's address, nor the name of a field
    spelling = text.casefold() if " " in text else text
    pattern = rf"(?<![\w@]){before}{re.escape(spelling)}(?!\w){after}"
    return _Term(spelling, text.casefold(), re.compile(pattern, re.IGNORECASE if " " in text else 0))


def _joiners_of(text: str) -> str:
    """The marks that make a name part of somebody else's: Ann Lee-Smith, maria.lopez. A random id has none."""
    if " " in text:
        return "-"
    return "-." if text.replace(".", "").isalpha() and text[1:] == text[1:].lower() else ""
