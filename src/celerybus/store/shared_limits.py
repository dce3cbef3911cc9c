"""A concurrency and a rate that several handlers share.

A handler that is refused joins the limit's waiters, and room is kept for it from then on. Otherwise the one whose call
has just ended would always be first to ask again.
"""

import json
from typing import NamedTuple
from zlib import crc32

from sqlalchemy import Connection, Text, bindparam, select

from celerybus.model.flow import Limit
from celerybus.model.rates import RateWindow
from celerybus.store import deliveries, limits, locks
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.sql import now_in_seconds
from celerybus.store.tables import handlers, shared_limits
from celerybus.store.wake_ups import Lane

_OFFER_LASTS = 2.0  # seconds; a waiter that does not come for its room by then has no process free
_NOTED_EVERY = 10.0  # seconds between the records that a waiter still asks
_ANY_NUMBER = 2**31

c = shared_limits.c

_NAME = bindparam("limit_name", type_=Text)
_STORED = [select(each).where(c.name == _NAME).scalar_subquery() for each in (c.recent_calls, c.waiters)]
_LOAD = Statement(select(*_STORED, now_in_seconds()))
_SAVE = upserting(
    shared_limits,
    lambda insert: insert.on_conflict_do_update(
        index_elements=["name"], set_={name: insert.excluded[name] for name in ("recent_calls", "waiters")}
    ),
    c.keys(),
)
_RUNNING = Statement(
    select(limits.calls_of(handlers.c.id)).where(
        (handlers.c.shared_limit == _NAME) | (handlers.c.id == bindparam("handler"))
    )
)


class Waiter(NamedTuple):
    handler_id: int
    slots: int  # what its claim would take of the concurrency,
    calls: int  # and of the rate
    asked_at: float
    offered_at: float | None = None  # since when room has been kept for it


def lock(connection: Connection, limit: Limit) -> None:
    """After the handler's lock."""
    locks.lock(connection, locks.LIMITS - crc32(limit.name.encode()) % 2**30)


def _waiters(stored: str | None, now: float) -> list[Waiter]:
    waiters = map(Waiter._make, json.loads(stored or "[]"))
    return [each for each in waiters if each.offered_at is None or each.offered_at > now - _OFFER_LASTS]


def waiting_handlers(connection: Connection, within: float) -> set[int]:
    """Those that a limit has refused in the last so many seconds, and not admitted since."""
    rows = connection.execute(select(c.waiters, now_in_seconds()))
    return {each.handler_id for stored, now in rows for each in _waiters(stored, now) if each.asked_at > now - within}


class Share:
    """What one claim may have of a limit, which must be locked. It ends with `wait` or `spend`."""

    def __init__(self, connection: Connection, handler_id: int, limit: Limit) -> None:
        self._connection, self._handler_id, self._limit = connection, handler_id, limit
        named = {"limit_name": limit.name}
        running = _RUNNING.rows_later(connection, **named, handler=handler_id) if limit.concurrency else ()
        self._recent_calls, waiters, self._now = _LOAD.rows(connection, **named)[0]
        self._window = RateWindow(limit.rate, self._recent_calls, self._now) if limit.rate else None
        self._stored = self._waiters = _waiters(waiters, self._now)
        slots = limit.concurrency - sum(calls for (calls,) in running) if limit.concurrency else _ANY_NUMBER
        calls = self._window.room if self._window else _ANY_NUMBER

        ahead = self._ahead() if slots > 0 and calls else {}
        self._waiters = [
            each._replace(offered_at=each.offered_at or self._now) if each in ahead else each for each in self._waiters
        ]
        self.to_wake = set(ahead.values())
        self.slots = slots - sum(each.slots for each in ahead)
        self.calls = calls - sum(each.calls for each in ahead)
        self.retry_in: float | None = None
        if self._window and not calls:
            self.retry_in = self._window.opens_in
        elif ahead:
            self.retry_in = _OFFER_LASTS

    def _ahead(self) -> dict[Waiter, Lane]:
        """The waiters that have more urgent work than this handler, or as urgent and asked first."""
        order = list(dict.fromkeys([*(each.handler_id for each in self._waiters), self._handler_id]))
        if len(order) == 1:
            return {}
        due = sorted(deliveries.due_lanes(self._connection, order), reverse=True)
        lanes = {lane.handler_id: lane for lane in due}  # the most urgent of each
        self._waiters = [each for each in self._waiters if each.handler_id in lanes]
        rank = {each: (lanes[each].level if each in lanes else _ANY_NUMBER, order.index(each)) for each in order}
        return {
            each: lanes[each.handler_id] for each in self._waiters if rank[each.handler_id] < rank[self._handler_id]
        }

    def wait(self, slots: int, calls: int) -> None:
        """The handler wanted so much, and was refused."""
        by_handler = {each.handler_id: each for each in self._waiters}
        known = by_handler.get(self._handler_id)
        if known is None or known.offered_at or known.asked_at < self._now - _NOTED_EVERY:
            by_handler[self._handler_id] = Waiter(self._handler_id, slots, calls, self._now)
        self._save(list(by_handler.values()), self._recent_calls)

    def spend(self, calls: int) -> None:
        """The handler has had its chance, and made so many calls of it."""
        recent_calls = self._recent_calls
        if self._window and calls:
            self._window.spend(calls)
            recent_calls = self._window.dump()
        self._save([each for each in self._waiters if each.handler_id != self._handler_id], recent_calls)

    def _save(self, waiters: list[Waiter], recent_calls: str | None) -> None:
        if (waiters, recent_calls) != (self._stored, self._recent_calls):
            _SAVE.send(self._connection, name=self._limit.name, recent_calls=recent_calls, waiters=json.dumps(waiters))
