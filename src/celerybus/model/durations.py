"""A duration is a `timedelta`, a number of seconds, or text such as "1h30m": in settings, options and commands."""

import re
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

from celerybus.model.errors import BusError

Duration = timedelta | float | str

LONGEST = timedelta(days=36_500).total_seconds()

_UNITS = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], Decimal("0.001")),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], Decimal(1)),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], Decimal(60)),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], Decimal(3600)),
    **dict.fromkeys(["d", "day", "days"], Decimal(86_400)),
    **dict.fromkeys(["w", "wk", "wks", "week", "weeks"], Decimal(604_800)),
}
_CALENDAR_UNITS = {"mo", "mos", "mon", "mth", "month", "months", "y", "yr", "yrs", "year", "years"}
_PART = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})\s*([A-Za-z]+)(?:,?\s+)?")


def seconds(value: object, what: str, *, positive: bool = False) -> float:
    number = value
    if isinstance(value, timedelta):
        number = value.total_seconds()
    elif isinstance(value, str | Decimal):
        try:
            number = parse(str(value))
        except ValueError as error:
            raise BusError(f"{what} must be a duration, not {value!r:.80}. {error}") from None
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise BusError(f"{what} must be a timedelta, a number of seconds or text such as '15m', not {value!r}.")
    if not 0 <= number <= LONGEST or (positive and number == 0):
        least = "more than 0 seconds" if positive else "0 seconds or more"
        raise BusError(f"{what} must be {least} and at most 100 years, not {number!r} seconds.")
    return float(number)


def parse(text: str) -> float:
    """The seconds in "90", "90s", "1h30m" or "2 days". A `ValueError` says how to write it instead."""
    with suppress(ValueError):
        return float(text)
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text.strip()):
        raise ValueError("Give a length of time, such as 15m, 90s, 1h30m or 7d.")
    sizes = [_size_of(unit) for _, unit in parts]
    if sizes != sorted(set(sizes), reverse=True):  # whoever writes 1m15d means a month
        raise ValueError("Give each unit once, the largest first, as in 1d12h30m. The unit m is minutes.")
    return float(sum(Decimal(number) * size for (number, _), size in zip(parts, sizes, strict=True)))


def _size_of(unit: str) -> Decimal:
    if unit in ("M", "Ms", "MS"):
        raise ValueError(f"{unit} could mean months. Write m for minutes and ms for milliseconds, or count in days.")
    if unit.lower() in _CALENDAR_UNITS:
        raise ValueError("Months and years differ in length. Count in days, as in 30d or 365d.")
    if unit.lower() not in _UNITS:
        raise ValueError("Give a length of time in ms, s, m, h, d or w, such as 15m, 90s, 1h30m or 7d.")
    return _UNITS[unit.lower()]
