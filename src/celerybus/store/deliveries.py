"""Adding deliveries, and finding those that are due."""

from collections.abc import Collection
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, func, insert, select, text, update

from celerybus.priorities import LEVELS, level_of
from celerybus.store.sql import SQLITE_NOW, among, clock, constant, now, seconds_since, taken_by
from celerybus.store.tables import State, deliveries, handlers, outbox
from celerybus.store.wake_ups import Lane

d = deliveries.c

READY = d.state == constant(State.READY)
SCHEDULED = d.state == constant(State.SCHEDULED)
FAILED = d.state == constant(State.FAILED)
UNCLAIMED = d.claim.is_(None)
RELEASED: dict[str, Any] = {"claim": None, "process_id": None, "counted": None}

_PROMOTION_BATCH = 2000


def add(connection: Connection, handler_id: int, subject: int, priority: int, key: str | None = None) -> Lane:
    connection.execute(_ADD, {"handler_id": handler_id, "subject": subject, "priority": priority, "key": key})
    return Lane(handler_id, level_of(priority))


_ADD = insert(deliveries).values(state=State.READY, due_at=now())

_INTO = "INSERT INTO bus_deliveries (handler_id, priority, subject, key, state, due_at) SELECT :handler, :priority"
_NOW = "statement_timestamp() + make_interval(secs => :offset)"
_ADD_MANY = {
    ("sqlite", False): text(
        f"{_INTO}, value, NULL, 'ready', {SQLITE_NOW} + :offset FROM json_each(:subjects) "
        "WHERE true ON CONFLICT DO NOTHING"
    ),
    ("postgresql", False): text(
        f"{_INTO}, unnest(CAST(translate(:subjects, '[]', '{{}}') AS bigint[])), NULL, 'ready', {_NOW}"
    ),
    ("sqlite", True): text(
        f"{_INTO}, key, value, 'ready', {SQLITE_NOW} + :offset FROM json_each(:subjects) "
        "WHERE true ON CONFLICT DO NOTHING"
    ),
    ("postgresql", True): text(
        f"{_INTO}, key::bigint, value, 'ready', {_NOW} FROM json_each_text(CAST(:subjects AS json)) "
        "ON CONFLICT DO NOTHING"
    ),
}


def add_many(
    connection: Connection, handler_id: int, priority: int, subjects: list[int] | dict[int, str | None]
) -> int:
    """Given a list, the subjects must be new to the handler. A dict gives each its key, and may repeat."""
    return connection.execute(
        _ADD_MANY[connection.dialect.name, isinstance(subjects, dict)],
        {
            "handler": handler_id,
            "priority": priority,
            "subjects": to_json(subjects).decode(),
            "offset": clock.offset,
        },
        execution_options={"preserve_rowcount": True},
    ).rowcount


_FALLEN_DUE = select(deliveries).where(SCHEDULED, d.due_at <= now()).order_by(d.due_at).limit(_PROMOTION_BATCH)
_PROMOTE = update(deliveries).where(taken_by(_FALLEN_DUE)).values(state=State.READY)
_DELAY_OVER = select(outbox).where(outbox.c.due_at <= now()).order_by(outbox.c.due_at).limit(_PROMOTION_BATCH)
_PROMOTE_EVENTS = update(outbox).where(taken_by(_DELAY_OVER)).values(due_at=None)


def promote(connection: Connection) -> None:
    """Make ready a batch of what has fallen due. Claims thus never meet work that lies in the future."""
    connection.execute(_PROMOTE)
    connection.execute(_PROMOTE_EVENTS)


class Survey(NamedTuple):
    events_wait: bool
    deliveries_wait: bool
    next_due_in: float | None


_SURVEY = select(
    select(outbox.c.priority).where(outbox.c.due_at.is_(None)).order_by(outbox.c.priority).limit(1).scalar_subquery(),
    select(d.handler_id).where(READY, UNCLAIMED).order_by(d.handler_id, d.priority).limit(1).scalar_subquery(),
    seconds_since(select(func.min(d.due_at)).where(SCHEDULED).scalar_subquery()),
    seconds_since(select(func.min(outbox.c.due_at)).where(outbox.c.due_at.is_not(None)).scalar_subquery()),
)


def survey(connection: Connection) -> Survey:
    """All that an idle worker asks, in one statement however many handlers there are."""
    event, delivery, *overdue = connection.execute(_SURVEY).one()
    waits = [-seconds for seconds in overdue if seconds is not None]
    return Survey(event is not None, delivery is not None, min(waits, default=None))


_DUE_LANES = select(
    handlers.c.id,
    *(
        select(d.priority)
        .where(d.handler_id == handlers.c.id, READY, UNCLAIMED, d.priority > int(above), d.priority <= int(level))
        .order_by(d.priority, d.subject)
        .limit(1)
        .scalar_subquery()
        for above, level in zip((0, *LEVELS), LEVELS, strict=False)
    ),
).where(among(handlers.c.id, "ids"), ~handlers.c.paused)


def due_lanes(connection: Connection, handler_ids: Collection[int]) -> set[Lane]:
    return {
        Lane(handler_id, level_of(priority))
        for handler_id, *priorities in connection.execute(_DUE_LANES, {"ids": list(handler_ids)})
        for priority in priorities
        if priority is not None
    }
