"""Adding deliveries, and finding those that are due."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Integer,
    bindparam,
    case,
    exists,
    func,
    insert,
    select,
    update,
)

from celerybus.model.priorities import LEVELS, level_of
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.sql import Numbers, among, constant, construct, now, now_in_seconds, seconds_since, taken_by
from celerybus.store.tables import (
    State,
    deliveries,
    events,
    handlers,
    outbox,
    partition_windows,
    run_signals,
    turns,
    wake_ups,
)
from celerybus.store.wake_ups import Lane

d = deliveries.c

READY = d.state == constant(State.READY)
SCHEDULED = d.state == constant(State.SCHEDULED)
FAILED = d.state == constant(State.FAILED)
PARTITIONED = d.state == constant(State.PARTITIONED)
UNCLAIMED = d.claim.is_(None)
PAUSED = exists().where(handlers.c.id == bindparam("handler"), handlers.c.paused)
# A retry joins the queue when it falls due, so work that keeps failing cannot starve what came later.
QUEUE_ORDER = (d.priority, d.due_at, d.subject)
RELEASED: dict[str, Any] = {"claim": None, "process_id": None, "counted": None}

# The deliveries of the parameters `handler` and `subjects`. One that another transaction is changing may be missed.
THESE: ColumnElement[bool] = construct("deliveries_of")(
    bindparam("handler", type_=Integer), bindparam("subjects", type_=Numbers())
)

_PROMOTION_BATCH = 2000


_ADD = Statement(
    insert(deliveries).values(state=constant(State.READY), due_at=now()),
    setting=("handler_id", "subject", "priority", "key"),
)


def add(connection: Connection, handler_id: int, subject: int, priority: int, key: str | None = None) -> Lane:
    _ADD.send(connection, handler_id=handler_id, subject=subject, priority=int(priority), key=key)
    return Lane(handler_id, level_of(priority))


_INTO = "INSERT INTO bus_deliveries (handler_id, priority, subject, key, state, due_at)"
_ADD_NEW = spelt(
    _INTO + " SELECT handler.value, :priority, subject.value, NULL, 'ready', {now} FROM {handlers_by_subjects}"
)
_ADD_KEYED = spelt(
    _INTO + " SELECT :handler, :priority, CAST(key AS bigint), value, 'ready', {now} FROM {entries(:keys)} "
    "WHERE true ON CONFLICT DO NOTHING"
)


def add_new(connection: Connection, handler_ids: list[int], priority: int, subjects: Sequence[int]) -> None:
    """Add a delivery of each subject for each handler. None of them may exist yet."""
    lists = {"handlers": to_json(handler_ids).decode(), "subjects": to_json(subjects).decode()}
    _ADD_NEW.send(connection, priority=priority, **lists)


def add_many(connection: Connection, handler_id: int, priority: int, keys: dict[int, str | None]) -> int:
    """Add a delivery for each subject, with its key, unless the handler has one. Returns how many were added."""
    return _ADD_KEYED.count(connection, handler=handler_id, priority=int(priority), keys=to_json(keys).decode())


_FALLEN_DUE = select(deliveries).where(SCHEDULED, d.due_at <= now()).order_by(d.due_at).limit(_PROMOTION_BATCH)
_PROMOTE = update(deliveries).where(taken_by(_FALLEN_DUE)).values(state=State.READY)
_DELAY_OVER = (
    select(outbox.c.event_seq).where(outbox.c.due_at <= now()).order_by(outbox.c.due_at).limit(_PROMOTION_BATCH)
)
_DUE_AT = select(outbox.c.due_at).where(outbox.c.event_seq == events.c.seq).scalar_subquery()
_KEEP_DUE_TIMES = update(events).where(among(events.c.seq, "seqs")).values(due_at=_DUE_AT)
_PROMOTE_EVENTS = update(outbox).where(among(outbox.c.event_seq, "seqs")).values(due_at=None)


def promote(connection: Connection) -> None:
    """Make ready a batch of what has fallen due. Claims thus never meet work that lies in the future."""
    connection.execute(_PROMOTE)
    if seqs := connection.scalars(_DELAY_OVER.with_for_update(skip_locked=True)).all():
        connection.execute(_KEEP_DUE_TIMES, {"seqs": seqs})
        connection.execute(_PROMOTE_EVENTS, {"seqs": seqs})


class Survey(NamedTuple):
    events_wait: bool
    deliveries_wait: bool
    next_due_in: float | None
    has_partitions: bool


_SURVEY = Statement(
    select(
        select(outbox.c.priority)
        .where(outbox.c.due_at.is_(None))
        .order_by(outbox.c.priority)
        .limit(1)
        .scalar_subquery(),
        select(d.handler_id).where(READY, UNCLAIMED).order_by(d.handler_id, d.priority).limit(1).scalar_subquery(),
        select(func.min(turns.c.handler_id)).scalar_subquery(),
        select(func.min(partition_windows.c.empty_at)).scalar_subquery() <= now_in_seconds(),
        seconds_since(select(func.min(d.due_at)).where(SCHEDULED).scalar_subquery()),
        seconds_since(select(func.min(outbox.c.due_at)).where(outbox.c.due_at.is_not(None)).scalar_subquery()),
        seconds_since(select(func.min(run_signals.c.due_at)).scalar_subquery()),
    )
)


def survey(connection: Connection) -> Survey:
    """All that an idle worker asks, in one statement however many handlers there are."""
    event, delivery, turn, has_empty_window, *overdue = _SURVEY.rows(connection)[0]
    waits = [-seconds for seconds in overdue if seconds is not None]
    has_turns = turn is not None
    deliveries_wait, has_partitions = delivery is not None or has_turns, has_turns or bool(has_empty_window)
    return Survey(event is not None, deliveries_wait, min(waits, default=None), has_partitions)


def _due_at(above: int, level: int) -> ColumnElement[Any]:
    first = (
        select(d.priority)
        .where(d.handler_id == handlers.c.id, READY, UNCLAIMED, d.priority > above, d.priority <= level)
        .order_by(*QUEUE_ORDER)
        .limit(1)
    )
    t = turns.c
    turn = select(t.level).where(t.handler_id == handlers.c.id, t.scheme == handlers.c.scheme, t.level == level)
    turn = turn.where(t.due_at <= now_in_seconds()).order_by(t.due_at).limit(1)
    priority = func.coalesce(first.scalar_subquery(), turn.scalar_subquery())
    woken = exists().where(wake_ups.c.handler_id == handlers.c.id, wake_ups.c.level == level)
    return case((bindparam("woken_too", type_=Boolean) | ~woken, priority))


_DUE_LANES = Statement(
    select(handlers.c.id, *(_due_at(int(above), int(level)) for above, level in pairwise((0, *LEVELS)))).where(
        among(handlers.c.id, "ids"), ~handlers.c.paused
    )
)


def due_lanes(connection: Connection, handler_ids: Collection[int], *, woken_too: bool = True) -> set[Lane]:
    """The lanes with due work. Those whose wake-up is on its way can be left out: they are the slow ones to search."""
    return {
        Lane(handler_id, level_of(priority))
        for handler_id, *priorities in _DUE_LANES.rows(connection, ids=list(handler_ids), woken_too=woken_too)
        for priority in priorities
        if priority is not None
    }
