"""Events on their way into the outbox."""

import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from operator import attrgetter
from typing import Any, TypedDict, TypeVar

from pydantic import BaseModel
from sqlalchemy import Connection

from celerybus.engine.wake_up_sender import NEW_EVENTS
from celerybus.events import replayed
from celerybus.model import payloads, tracing
from celerybus.model.causes import MAX_CIRCLING, UNHURRIED_DELAY
from celerybus.model.checking import refuse_unknown
from celerybus.model.durations import LONGEST, Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.events import Catalog
from celerybus.model.names import Key, checked_key, digest, new_id, references_in
from celerybus.model.priorities import checked_priority, level_of
from celerybus.origins import Origin
from celerybus.store import earlier, events
from celerybus.store.events import NewEvent
from celerybus.store.sql import clock
from celerybus.store.wake_ups import Lane

T = TypeVar("T")

Data = Mapping[str, Any] | BaseModel
Emitted = BaseModel | tuple[str, Data]

MAX_METADATA_BYTES = 64 * 1024

_COUNT_ONE_IN = 20  # counting a loop's events is slow, and a loop has plenty
_stopped_loops: set[str] = set()
_PRIORITY = attrgetter("priority")


class EmitManyOptions(TypedDict, total=False):
    priority: int | None
    delay: Duration | None
    at: datetime | None
    metadata: Mapping[str, Any] | None
    correlation_id: Key | None


class EmitOptions(EmitManyOptions, total=False):
    idempotency_key: Key | None


def pairs(many: Iterable[Emitted], options: Mapping[str, Any]) -> list[tuple[object, object]]:
    refuse_unknown(options, EmitManyOptions.__annotations__, "an option of emit_many")
    if isinstance(many, str | BaseModel | Mapping) or not isinstance(many, Iterable):
        raise BusError(f"emit_many takes a list of events or of (name, data) pairs, not a {type(many).__name__}.")
    return [item if isinstance(item, (tuple, list)) and len(item) == 2 else (item, None) for item in many]


class Emits:
    def __init__(
        self,
        catalog: Catalog,
        given: Iterable[tuple[object, object]],
        options: Mapping[str, Any],
        origin: Origin | None,
    ) -> None:
        self._origin = origin
        priority = delay = at = metadata = key = correlation_id = None
        if options:
            refuse_unknown(options, EmitOptions.__annotations__, "an option of emit")
            priority = _optional(options, "priority", lambda value, _: checked_priority(value))
            delay = _optional(options, "delay", seconds) or None
            at = _optional(options, "at", _timestamp)
            if at is not None and options.get("delay") is not None:
                raise BusError("An emit takes either delay= or at=, not both.")
            metadata = _optional(options, "metadata", stored_metadata)
            key = _optional(options, "idempotency_key", checked_key)
            correlation_id = _optional(options, "correlation_id", checked_key)

        self.new: list[NewEvent] = []
        for event, data in given:
            name, declared, fields, payload, unset = catalog.pack(event, data)
            self.new.append(
                NewEvent(
                    new_id("evt"),
                    name,
                    payload,
                    priority or declared,
                    priority is not None,
                    delay,
                    references_in(fields),
                    metadata,
                    key,
                    correlation_id,
                    unset=unset,
                    at=at,
                )
            )
        if self.new and tracing.is_on():
            names = {event.name for event in self.new}
            with tracing.sending(names.pop() if len(names) == 1 else None, [event.id for event in self.new]):
                self.new = [_caused(event, origin or Origin()) for event in self.new]
        elif origin is not None:
            self.new = [_caused(event, origin) for event in self.new]

    def answer_without_database(self) -> list[str]:
        if self.new and self.new[0].idempotency_key is not None:
            raise BusError("In an async handler, an emit with an idempotency_key must be `await ctx.aemit(...)`.")
        return [event.id for event in self.new]

    def to(self, connection: Connection) -> tuple[list[str], Lane | None]:
        if not self.new:
            return [], None
        moves = []
        if self._origin is not None:
            self._stop_wide_loops(connection, self._origin)
            moves = list(replayed.moves(connection, self._origin, self.new))
        first = self.new[0]
        while not events.insert(connection, self.new) and first.idempotency_key is not None:
            if holder := events.id_for_key(connection, first.name, first.idempotency_key):  # unless just pruned
                return [holder], None
        for move in moves:
            earlier.move_event(connection, *move)
        return [event.id for event in self.new], self.lane

    @property
    def lane(self) -> Lane | None:
        return None if _wait_of(self.new[0]) > 0 else Lane(NEW_EVENTS, level_of(max(map(_PRIORITY, self.new))))

    def _stop_wide_loops(self, connection: Connection, origin: Origin) -> None:
        for event in self.new:
            if (first := event.circling_from) is None:
                continue
            if random.randrange(_COUNT_ONE_IN) == 0 and events.count_circling(connection, first) > MAX_CIRCLING:
                _stopped_loops.add(first)
            if first in _stopped_loops:
                raise origin.cause.loop(event.name, f"it has branched into more than {MAX_CIRCLING:,} events")


def _caused(event: NewEvent, origin: Origin) -> NewEvent:
    content, keyed_by = digest(event.name, event.payload), origin.keyed_by(event.references)
    by_name = (event.name, keyed_by.ordinal(event.name, event.id))
    cause = origin.handed_on(content, origin.ordinal(content, event.id), keyed_by, by_name)
    if _wait_of(event) >= UNHURRIED_DELAY:
        cause = replace(cause, chain=[])
    return event._replace(
        correlation_id=event.correlation_id or cause.correlation_id,
        causation_id=cause.id,
        cause=cause.dump(),
        lineage=cause.ordinal_lineage or None,
        circling_from=cause.circling_from(event.name),
    )


def _optional(options: Mapping[str, Any], name: str, check: Callable[[Any, str], T]) -> T | None:
    value = options.get(name)
    return None if value is None else check(value, name)


def _wait_of(event: NewEvent) -> float:
    """About how many seconds it is held back. The database's clock decides exactly."""
    return (event.delay or 0.0) if event.at is None else _seconds_until(event.at)


def _seconds_until(timestamp: float) -> float:
    return timestamp - time.time() - clock.offset


def _timestamp(value: object, what: str) -> float:
    if not isinstance(value, datetime):
        raise BusError(f"{what} must be a datetime with a time zone, not {value!r:.80}. For a duration use delay=.")
    if value.utcoffset() is None:
        raise BusError(f"{what} needs a time zone, which {value} lacks. Give it one, as in tzinfo=ZoneInfo('UTC').")
    if _seconds_until(value.timestamp()) > LONGEST:
        raise BusError(f"{what} must be at most 100 years from now, not {value}.")
    return max(value.timestamp(), 0.0)


def stored_metadata(value: object, what: str) -> str:
    if not isinstance(value, Mapping):
        raise BusError(f"{what} must be a mapping, not {type(value).__name__}.")
    return payloads.encode(value, "The metadata", limit=MAX_METADATA_BYTES, exact=True)
