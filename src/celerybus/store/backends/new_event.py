"""An event as a backend is given it to store."""

from typing import NamedTuple


class NewEvent(NamedTuple):
    id: str
    name: str
    payload: str
    priority: int
    priority_given: bool
    delay: float | None
    references: list[str]
    metadata: str | None = None
    idempotency_key: str | None = None
    correlation_id: str | None = None
    causation_id: str | None = None
    cause: str | None = None
    circling_from: str | None = None
    unset: str | None = None
    lineage: str | None = None
    at: float | None = None  # in place of a delay: seconds since 1970. If that has passed, the event is not delayed


# The fields that are columns of bus_events, each with its index in the tuple.
_ELSEWHERE = ("priority_given", "delay", "at", "references")
COLUMNS = {name: index for index, name in enumerate(NewEvent._fields) if name not in _ELSEWHERE}

INTO_EVENTS = f"INSERT INTO bus_events ({', '.join(COLUMNS)}, created_at)"
INTO_OUTBOX = "INSERT INTO bus_outbox (event_seq, name, priority, priority_given, due_at)"
