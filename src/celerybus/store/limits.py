"""Concurrency and rate limits, across all workers. Callers hold the handler's lock."""

import json

from sqlalchemy import Connection, bindparam, func, select, true, update

from celerybus.options import Rate
from celerybus.store.deliveries import SPANNED, d
from celerybus.store.sql import now
from celerybus.store.statements import Statement
from celerybus.store.tables import deliveries, handlers

_claims = select(func.count().label("deliveries")).where(d.handler_id == bindparam("handler"), d.counted.is_not(None))
_COUNTED = Statement(_claims.group_by(d.claim))
_THIS = handlers.c.id == bindparam("handler")
_RECENT = select(handlers.c.recent_calls, now()).where(_THIS)
_REMEMBER = update(handlers).where(_THIS)

_MOST_ENTRIES = 100


def running(connection: Connection, handler_id: int, *, one_by_one: bool) -> int:
    """How many calls are under way. A claim whose deliveries run one by one is a single call at a time."""
    claims = _COUNTED.rows(connection, handler=handler_id)
    return len(claims) if one_by_one else sum(claim.deliveries for claim in claims)


_HOLD = Statement(
    update(deliveries)
    .where(d.handler_id == bindparam("handler"), SPANNED, d.claim == bindparam("token"))
    .values(counted=true())
)


def hold_place(connection: Connection, handler_id: int, token: int, first: int, last: int) -> None:
    """Count a claim as under way for as long as it holds any of the subjects from `first` to `last`."""
    _HOLD.send(connection, handler=handler_id, token=token, first=first, last=last)


class Window:
    """The calls of the last period, so that no period ever holds more than the rate allows."""

    def __init__(self, connection: Connection, handler_id: int, rate: Rate) -> None:
        self._connection, self._handler_id, self._rate = connection, handler_id, rate
        stored, moment = connection.execute(_RECENT, {"handler": handler_id}).one()
        self._now: float = moment.timestamp()
        self._entries: list[tuple[float, int]] = [
            (at, calls) for at, calls in json.loads(stored or "[]") if at > self._now - rate.period
        ]

    @property
    def room(self) -> int:
        return max(0, self._rate.calls - sum(calls for _, calls in self._entries))

    @property
    def opens_in(self) -> float:
        return self._entries[0][0] + self._rate.period - self._now

    def spend(self, calls: int) -> None:
        # Entries that are close in time are joined at the later one, which can only err on the safe side.
        step = self._rate.period / _MOST_ENTRIES
        if self._entries and self._entries[-1][0] // step == self._now // step:
            calls += self._entries.pop()[1]
        self._entries.append((self._now, calls))
        self._connection.execute(_REMEMBER, {"handler": self._handler_id, "recent_calls": json.dumps(self._entries)})
