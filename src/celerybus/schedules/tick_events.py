"""The events that a stored schedule emits."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from celerybus.model import payloads
from celerybus.model.errors import BusError
from celerybus.model.events import SCHEDULE, SCHEDULED_FOR
from celerybus.model.names import new_id, references_in
from celerybus.store import events
from celerybus.store.events import NewEvent

_ANY_SIZE = 2**31  # the user's part of the metadata was checked when it was stored


def events_of(schedule: Any, ticks: Sequence[datetime]) -> list[NewEvent]:
    try:
        references = references_in(payloads.decode(schedule.payload))
        metadata = {**payloads.decode(schedule.metadata or "{}"), SCHEDULE: schedule.name}
    except Exception:  # whose text might quote a secret
        raise BusError("The schedule's stored event cannot be read. Store it again with bus.schedule.") from None
    return [
        NewEvent(
            new_id("evt"),
            schedule.event_name,
            schedule.payload,
            schedule.priority,
            schedule.priority_given,
            None,
            references,
            payloads.encode({**metadata, SCHEDULED_FOR: tick}, limit=_ANY_SIZE),
            unset=schedule.unset,
        )
        for tick in ticks
    ]


def insert(connection: Connection, new: Sequence[NewEvent]) -> None:
    for priority_given in (False, True):  # the events of one insert share it
        if alike := [event for event in new if event.priority_given == priority_given]:
            events.insert(connection, alike)
