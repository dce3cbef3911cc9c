"""Concurrency and rate limits, across all workers. Callers must have the handler's lock."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, select, update

from celerybus.model.rates import Rate, RateWindow
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.deliveries import d
from celerybus.store.sql import now
from celerybus.store.tables import handlers, slots

s = slots.c

_STILL_CLAIMED = (
    select(d.subject)
    .where(d.handler_id == s.handler_id, d.subject.between(s.first_subject, s.last_subject), d.claim == s.token)
    .limit(1)
    .correlate(slots)
    .scalar_subquery()
)
_FREE_SLOTS = Statement(delete(slots).where(s.handler_id == bindparam("handler"), _STILL_CLAIMED.is_(None)))


def calls_of(handler_id: Any) -> ColumnElement[int]:
    """How many calls are under way. A claim whose deliveries run one by one is a single call at a time.

    Both kinds are counted, since in a deploy some workers may run a handler on threads and others not.
    """
    taken = select(s.token).where(s.handler_id == handler_id, _STILL_CLAIMED.is_not(None)).correlate(handlers)
    counted = select(func.count()).where(d.handler_id == handler_id, d.counted.is_not(None), d.claim.not_in(taken))
    return taken.with_only_columns(func.count()).scalar_subquery() + counted.scalar_subquery()


_RUNNING = Statement(select(calls_of(bindparam("handler"))))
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


def running(connection: Connection, handler_id: int) -> int:
    _FREE_SLOTS.send(connection, handler=handler_id)
    return int(_RUNNING.scalar(connection, handler=handler_id))


def take_slot(connection: Connection, handler_id: int, token: int, subjects: Collection[int]) -> None:
    """The claim keeps the slot for as long as it has any of the subjects. This needs no lock."""
    _TAKE.send(connection, handler_id=handler_id, token=token, first_subject=min(subjects), last_subject=max(subjects))


def window(connection: Connection, handler_id: int, rate: Rate) -> RateWindow:
    stored, moment = connection.execute(_RECENT, {"handler": handler_id}).one()
    return RateWindow(rate, stored, moment.timestamp())


def save_window(connection: Connection, handler_id: int, spent: RateWindow) -> None:
    connection.execute(_REMEMBER, {"handler": handler_id, "recent_calls": spent.dump()})
