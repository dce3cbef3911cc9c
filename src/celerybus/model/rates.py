"""Rate limits, and the calls that count against one."""

import json
import re
from typing import NamedTuple, Self

from celerybus.model.durations import seconds
from celerybus.model.errors import BusError

_RATE = re.compile(r"(?P<calls>\d(_?\d){0,15}(\.\d{1,9})?)\s*/\s*(?P<period>.*[A-Za-z])")
_MOST_ENTRIES = 100


class Rate(NamedTuple):
    calls: int
    period: float

    @classmethod
    def parse(cls, text: object, option: str = "rate_limit") -> Self:
        found = _RATE.fullmatch(text.strip()) if isinstance(text, str) else None
        calls = float(found["calls"]) if found else 0
        if not found or calls == 0:
            raise BusError(f"{option} must look like '100/s', '10/m', '5/h' or '20/10s', not {text!r}.")
        per = found["period"]
        period = seconds(f"1{per}" if per.isalpha() else per, f"{option}'s period", positive=True)
        whole = max(1, int(calls))
        return cls(whole, period * whole / calls)

    @property
    def per_claim(self) -> int:
        """Few, because a delivery that is given back has still spent its share of the rate."""
        return max(1, int(self.calls / self.period / 10))


class RateWindow:
    """The calls of the last period, so that no period ever has more than the rate allows. Times are in seconds."""

    def __init__(self, rate: Rate, stored: str | None, now: float) -> None:
        self._rate, self._now = rate, now
        self._entries: list[tuple[float, int]] = [
            (at, calls) for at, calls in json.loads(stored or "[]") if at > now - rate.period
        ]

    @property
    def room(self) -> int:
        return max(0, self._rate.calls - sum(calls for _, calls in self._entries))

    @property
    def opens_in(self) -> float:
        return self._entries[0][0] + self._rate.period - self._now

    @property
    def empty_at(self) -> float:
        return self._entries[-1][0] + self._rate.period if self._entries else self._now

    def spend(self, calls: int) -> None:
        # Entries that are close in time are joined at the later one, which can only err on the safe side.
        step = self._rate.period / _MOST_ENTRIES
        if self._entries and self._entries[-1][0] // step == self._now // step:
            calls += self._entries.pop()[1]
        self._entries.append((self._now, calls))

    def refund(self, spent_at: float) -> None:
        """Take back one call that was counted at that time, and never made."""
        index = next((index for index, (at, _) in enumerate(self._entries) if at >= spent_at), None)
        if index is not None and spent_at > self._now - self._rate.period:
            at, calls = self._entries[index]
            self._entries[index : index + 1] = [(at, calls - 1)] if calls > 1 else []

    def dump(self) -> str:
        return json.dumps(self._entries)
