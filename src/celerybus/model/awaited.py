"""What a run waits for: an event of one name, whose fields have given values."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import NamedTuple
from uuid import UUID

from celerybus.model import payloads
from celerybus.model.errors import BusError
from celerybus.model.names import digest

_MISSING = object()


class Awaited(NamedTuple):
    name: str
    values: Mapping[str, str]  # each field's, as `comparable` gives it
    reference: str | None = None  # an id among them, by which the event is indexed
    quoted: str | None = None  # one that the payload's stored text must contain

    @property
    def fields(self) -> str:
        return json.dumps(sorted(self.values))

    @property
    def shape(self) -> str:
        return shape_of(self.name, self.fields)

    @property
    def match(self) -> str:
        return _digest(self.values[field] for field in sorted(self.values))

    def is_met_by(self, payload: str) -> bool:
        return match_in(payload, sorted(self.values)) == self.match


def shape_of(name: str, fields: str | None) -> str:
    return digest(name, fields)[:16]


def _digest(values: Iterable[str]) -> str:
    return digest(*values)


def match_in(payload: str, fields: Iterable[str]) -> str | None:
    """The `match` of the runs that wait for this payload by these fields. None if it lacks one, or cannot be read."""
    try:
        data = payloads.decode(payload)
        return _digest(comparable(_at(data, field)) for field in fields)
    except Exception:
        return None


def _at(data: object, path: str) -> object:
    if isinstance(data, dict) and path in data:
        return data[path]
    first, _, rest = path.partition(".")
    return _at(data.get(first), rest) if rest and isinstance(data, dict) else _MISSING


def comparable(value: object) -> str:
    """Equal values give equal text. As everywhere, an id is the same as text, an integer or a UUID."""
    match value:
        case Enum():
            return comparable(value.value)
        case None | bool():
            return f"\0{value}"
        case str() | int() | UUID():
            return str(value)
        case float() | Decimal() if (number := Decimal(str(value))).is_finite():
            text = f"{number:f}"
            return text.rstrip("0").removesuffix(".") if "." in text else text
        case datetime() if value.utcoffset() is not None:
            return value.astimezone(UTC).isoformat()
        case date():
            return value.isoformat()
    if isinstance(value, payloads.SECRETS):
        return comparable(value.get_secret_value())
    raise BusError(f"A {type(value).__name__} cannot be matched. Use text, a number, a UUID, a date or an enum.")


class Since(NamedTuple):
    """The moment at which a run started, as it tells the events that had committed by then from the rest."""

    last_event: int  # the highest `seq` among those that had
    snapshot: str | None  # "its own transaction:the lowest open:the next:the open ones", or None with one writer

    @property
    def unfinished(self) -> "Unfinished":
        if self.snapshot is None:
            return Unfinished(0, 0, range(0), [])
        own, lowest, following, still_open = self.snapshot.split(":")
        # The upper bound keeps out the ids of another server, from which the events may have been restored.
        later = range(int(following), int(following) + 100_000)
        return Unfinished(int(own), int(lowest), later, [int(each) for each in still_open.split(",") if each])

    def counts(self, seq: int, transaction_id: int | None) -> bool:
        return seq > self.last_event or (transaction_id is not None and self.unfinished.has(transaction_id))


class Unfinished(NamedTuple):
    """The transactions that had not committed when a run started."""

    own: int  # what this one emitted before the start does not count
    lowest: int
    later: range
    still_open: list[int]

    def has(self, transaction_id: int) -> bool:
        return transaction_id != self.own and (transaction_id in self.later or transaction_id in self.still_open)
