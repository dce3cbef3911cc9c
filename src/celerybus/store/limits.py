"""Concurrency and rate limits, across all workers. Callers must have the handler's lock."""

import json
from collections.abc import Collection

from sqlalchemy import Connection, bindparam, delete, func, select, update

from celerybus.model.options import Rate
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.deliveries import d
from celerybus.store.sql import now
from celerybus.store.tables import handlers, slots

s = slots.c

_STILL_CLAIMED = (
    select(d.subject)
    .where(d.handler_id == s.handler_id, d.subject.between(s.first_subject, s.last_subject), d.claim == s.token)
    .limit(1)
    .scalar_subquery()
)
_FREE_SLOTS = Statement(delete(slots).where(s.handler_id == bindparam("handler"), _STILL_CLAIMED.is_(None)))
_SLOTS = select(func.count()).where(s.handler_id == bindparam("handler"))
_COUNTED = select(func.count()).where(
    d.handler_id == bindparam("handler"), d.counted.is_not(None), d.claim.not_in(_SLOTS.with_only_columns(s.token))
)
_RUNNING = Statement(select(_SLOTS.scalar_subquery() + _COUNTED.scalar_subquery()))
_TAKE = upserting(
    slots,
    lambda insert: insert.on_conflict_do_update(
        index_elements=["handler_id", "token"],
        set_={name: insert.excluded[name] for name in ("first_subject", "last_subject")},
    ),
    slots.c.keys(),
)
_THIS = handlers.c.id == bindparam("handler")
_RECENT = select(handlers.c.recent_calls, now()).where(_THIS)
_REMEMBER = update(handlers).where(_THIS)

_MOST_ENTRIES = 100


def running(connection: Connection, handler_id: int) -> int:
    """How many calls are under way. A claim whose deliveries run one by one is a single call at a time.

    Both kinds are counted, since in a deploy some workers may run a handler on threads and others not.
    """
    _FREE_SLOTS.send(connection, handler=handler_id)
    return int(_RUNNING.scalar(connection, handler=handler_id))


def take_slot(connection: Connection, handler_id: int, token: int, subjects: Collection[int]) -> None:
    """The claim keeps the slot for as long as it has any of the subjects. This needs no lock."""
    _TAKE.send(connection, handler_id=handler_id, token=token, first_subject=min(subjects), last_subject=max(subjects))


class Window:
    """The calls of the last period, so that no period ever has more than the rate allows."""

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
