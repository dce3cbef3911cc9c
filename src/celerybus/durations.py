"""A duration is a `timedelta` or a number of seconds, everywhere."""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

from celerybus.errors import BusError

Duration = timedelta | float

LONGEST = timedelta(days=36_500).total_seconds()


def seconds(value: object, what: str, *, positive: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str | Decimal):  # as an environment variable or a Retry-After header gives it
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BusError(f"{what} must be a timedelta or a number of seconds, not {value!r}.")
    if not 0 <= value <= LONGEST or (positive and value == 0):
        least = "more than 0 seconds" if positive else "0 seconds or more"
        raise BusError(f"{what} must be {least} and at most 100 years, not {value!r} seconds.")
    return float(value)
