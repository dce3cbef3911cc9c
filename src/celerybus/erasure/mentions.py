"""Whether a record is about the person alone, about the person among others, or about somebody else."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from celerybus.erasure.person import Person
from celerybus.erasure.values import Value, values_in

Texts = Iterable[tuple[str, str | None]]  # a record's, each with the name of its column or step

_PREFIX = re.compile(r"[A-Za-z]+_")


class Tie(NamedTuple):
    """How a record is tied to the person."""

    is_shared: bool = False  # the person is one of several in it, so what came of it may be about any of them
    fields: frozenset[str] = frozenset()  # such as customer_id: those that have held the person's id on the way here


def tie_in(person: Person, texts: Texts) -> Tie:
    """Of a record that mentions the person."""
    own: set[tuple[str, str]] = set()
    others: set[tuple[str, str]] = set()
    fields = set()
    for value in _values(texts):
        is_own = person.is_in(value.text, value.spelt_out)
        (own if is_own else others).add((value.path, _shape(value.text)))
        if is_own and value.field.endswith(("_id", "Id")) and value.field not in ("resource_id", "correlation_id"):
            fields.add(value.field)
    return Tie(bool(own) and own <= others, frozenset(fields))


def is_of_another(texts: Texts, fields: Collection[str]) -> bool:
    """Of a record that does not mention the person: whether it has another id where its source has the person's."""
    return bool(fields) and any(value.field in fields for value in _values(texts))


def _shape(text: str) -> str:
    """What two people's ids, or two addresses, have in common."""
    if "@" in text:
        return "@"
    return prefix[0] if (prefix := _PREFIX.match(text)) else f"{any(map(str.isdigit, text))} {' ' in text}"


def _values(texts: Texts) -> Iterator[Value]:
    return (value for name, stored in texts for value in values_in(name, stored))
