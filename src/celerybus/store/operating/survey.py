"""The present: handlers, their backlogs and errors, live processes, and the sums of attempts."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Integer, Select, bindparam, case, func, select, union_all

from celerybus.model.priorities import LEVELS
from celerybus.store import keys
from celerybus.store.deliveries import FAILED, READY, SCHEDULED, d
from celerybus.store.operating.listing import STANDING, UNFINISHED
from celerybus.store.operating.paging import AnyRow
from celerybus.store.partitions import turns
from celerybus.store.sql import constant, now
from celerybus.store.statistics import ALL_TIME
from celerybus.store.tables import events, handlers, names, outbox, processes, statistics, subscriptions, unwanted

o, s = outbox.c, statistics.c

_CAP = bindparam("cap", type_=Integer)


def all_handlers(connection: Connection) -> Sequence[AnyRow]:
    return connection.execute(select(handlers).order_by(handlers.c.name)).all()


def all_names(connection: Connection) -> Sequence[AnyRow]:
    return connection.execute(select(names)).all()


def all_subscriptions(connection: Connection) -> Sequence[AnyRow]:
    return connection.execute(select(subscriptions).order_by(subscriptions.c.pattern)).all()


def unwanted_names(connection: Connection) -> Sequence[AnyRow]:
    return connection.execute(select(unwanted).order_by(unwanted.c.last_at.desc()).limit(200)).all()


def all_processes(connection: Connection) -> Sequence[AnyRow]:
    return connection.execute(select(processes).order_by(processes.c.started_at)).all()


def _tally(part: str, rows: Select[*tuple[Any, ...]]) -> Select[*tuple[Any, ...]]:
    """Counts at most `cap` rows, by all their columns but `due_at`. `part` tells which counts share that cap."""
    c = rows.limit(_CAP).subquery().c
    groups = [column for column in c if column.name != "due_at"]
    counts = func.count().label("number"), func.min(c.due_at).label("oldest")
    return select(constant(part).label("part"), *groups, *counts).group_by(*groups)


def _rows(state: Any) -> Select[*tuple[Any, ...]]:
    return select(d.handler_id, d.priority, d.process_id, d.due_at, state.label("state"))


_MINE = d.handler_id == bindparam("handler")
_IN_LINE = keys.in_line(d, bindparam("handler")) & d["key"].is_not(None)
_ready = _rows(STANDING).where(_MINE, READY).order_by(d.priority)
_OF_HANDLER = union_all(
    *(
        _tally(level.name, _ready.where(d.priority > int(above), d.priority <= int(level)))
        for above, level in zip((0, *LEVELS), LEVELS, strict=False)
    ),
    _tally("partitioned", _rows(constant("waiting")).where(turns.waiting_of(bindparam("handler")))),
    _tally("blocked", _rows(constant("blocked")).where(_IN_LINE, UNFINISHED["blocked"])),
    _tally("failed", _rows(constant("failed")).where(_MINE, FAILED)),
)
_SCHEDULED = _tally("scheduled", _rows(STANDING).where(SCHEDULED).order_by(d.due_at))


def backlog_of(connection: Connection, handler_id: int, cap: int) -> Sequence[AnyRow]:
    return connection.execute(_OF_HANDLER, {"handler": handler_id, "cap": cap}).all()


def scheduled_backlog(connection: Connection, cap: int) -> Sequence[AnyRow]:
    return connection.execute(_SCHEDULED, {"cap": cap}).all()


_undelayed = select(o.priority, o.name, o.event_seq).where(o.due_at.is_(None))
_new = _undelayed.order_by(o.priority, o.event_seq).limit(_CAP).subquery().c
_firsts = (
    select(_new.priority, _new.name, func.count().label("number"), func.min(_new.event_seq).label("seq"))
    .group_by(_new.priority, _new.name)
    .subquery()
    .c
)
_NEW_EVENTS = select(
    constant("new").label("part"),
    _firsts.priority,
    _firsts.name,
    constant("waiting").label("state"),
    _firsts.number,
    select(events.c.created_at).where(events.c.seq == _firsts.seq).scalar_subquery().label("oldest"),
)
_delay = case((o.due_at <= now(), constant("waiting")), else_=constant("scheduled")).label("state")
_delayed = select(o.name, o.priority, o.due_at, _delay).where(o.due_at.is_not(None))
_DELAYED_EVENTS = _tally("delayed", _delayed.order_by(o.due_at))


def outbox_backlog(connection: Connection, cap: int) -> Sequence[AnyRow]:
    return [row for query in (_NEW_EVENTS, _DELAYED_EVENTS) for row in connection.execute(query, {"cap": cap})]


_NEXT_EVENTS = select(
    select(o.event_seq).where(o.due_at.is_(None)).order_by(o.priority, o.event_seq).limit(1).scalar_subquery(),
    select(o.event_seq).where(o.due_at <= now()).order_by(o.due_at).limit(1).scalar_subquery(),
)


def next_events(connection: Connection) -> tuple[int | None, ...]:
    """The first in line of the new events, and of those whose delay is over."""
    return tuple(connection.execute(_NEXT_EVENTS).one())


_LAST_ATTEMPTS = (
    select(s.handler_id, s.level, s.outcome, func.max(s.last_at).label("at"))
    .where(s.minute == ALL_TIME, s.last_at.is_not(None))
    .group_by(s.handler_id, s.level, s.outcome)
)


def last_attempts(connection: Connection) -> Sequence[AnyRow]:
    """When each handler last ended an attempt, by level and outcome. Workers say so every 2 s."""
    return connection.execute(_LAST_ATTEMPTS).all()


def soon_after_an_error(connection: Connection, handler_id: int, limit: int) -> Sequence[int]:
    """Subjects whose last attempt went wrong, and whose next one is not waiting out a backoff."""
    query = select(d.subject).where(d.handler_id == handler_id, ~FAILED, d.error.is_not(None), d.due_at <= now(5))
    return connection.scalars(query.order_by(d.subject).limit(limit)).all()


def errors_of(connection: Connection, handler_id: int, cap: int) -> Sequence[AnyRow]:
    """A handler's failed and retrying deliveries, counted for each text of error."""
    found: list[AnyRow] = []
    for condition in (FAILED, UNFINISHED["retrying"]):
        rows = select(d.state, d.error, d.subject, d.due_at).where(d.handler_id == handler_id, condition)
        c = rows.limit(cap).subquery().c
        sums = func.count().label("number"), func.min(c.due_at).label("first"), func.max(c.due_at).label("last")
        query = select(c.state, c.error, func.max(c.subject).label("subject"), *sums).group_by(c.state, c.error)
        found += connection.execute(query)
    return found


def sums_since(connection: Connection, minute: int, by: Sequence[str], handler_id: int | None) -> Sequence[AnyRow]:
    groups = [s[name] for name in by]
    sums = [func.sum(s[name]).label(name) for name in ("attempts", "duration", "waited")]
    query = select(*groups, *sums).where(s.minute >= max(minute, ALL_TIME + 1)).group_by(*groups).order_by(*groups)
    return connection.execute(query if handler_id is None else query.where(s.handler_id == handler_id)).all()


def sums_of_all_time(connection: Connection) -> Sequence[AnyRow]:
    return connection.execute(select(statistics).where(s.minute == ALL_TIME)).all()
