"""Priorities, the five levels that they fall into, and each level's queue."""

from bisect import bisect_left
from contextlib import suppress
from enum import IntEnum

from celerybus.model.errors import BusError


class Priority(IntEnum):
    """Lower goes first. Any integer from CRITICAL to LOWEST is a priority; these five are the levels."""

    CRITICAL = 10
    HIGH = 50
    DEFAULT = 100
    LOW = 500
    LOWEST = 2_097_152

    @property
    def queue(self) -> str:
        return f"events.{self.name.lower()}"


LEVELS = tuple(Priority)


def level_of(priority: int) -> Priority:
    return LEVELS[bisect_left(LEVELS, priority)]


def checked_priority(value: object) -> int:
    if isinstance(value, str):  # a level's name or a number, as an environment variable gives it
        with suppress(ValueError):
            value = Priority.__members__.get(value.strip().upper()) or int(value)
    if not isinstance(value, int) or not Priority.CRITICAL <= value <= Priority.LOWEST:
        raise BusError(
            f"priority must be a Priority or an integer from {Priority.CRITICAL} to {Priority.LOWEST}, not {value!r}."
        )
    return int(value)


def delivery_priority(event: int, given_on_emit: bool, subscriber: int | None) -> int:
    """An emit or a subscriber overrides the declaration; when both do, the less urgent wins."""
    if subscriber is None:
        return event
    return max(event, subscriber) if given_on_emit else subscriber
