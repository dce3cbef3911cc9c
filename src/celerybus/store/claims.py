"""Claiming due deliveries."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from sqlalchemy import BigInteger, Connection, Float, Integer, bindparam, exists, func, select, tuple_, update

from celerybus.model.options import Flow
from celerybus.store import fan_out, keys, limits
from celerybus.store.backends.statements import Statement
from celerybus.store.cursors import START, Position
from celerybus.store.deliveries import QUEUE_ORDER, READY, RELEASED, THESE, UNCLAIMED, d
from celerybus.store.sql import constant, construct, seconds_since, taken_by
from celerybus.store.tables import State, deliveries, handlers
from celerybus.store.wake_ups import Lane

_SMALL_CLAIM = 100
_FEW_LINES = 8  # with more of them, the first of each is enough for a claim


@dataclass(slots=True)
class Request:
    lane: Lane  # the handler's more urgent deliveries are taken too, and first
    token: int
    process_id: int
    size: int
    flow: Flow
    patterns: Collection[str] = ()
    one_by_one: bool = True  # whether the claim makes one call at a time
    after: Position = START
    subject: int | None = None  # claim only this one
    helpers: int = 1  # how many other processes could take a claim now

    @property
    def takes_lines(self) -> bool:
        """Whether the claim may keep several deliveries of one key. Only a subscriber has patterns."""
        return self.one_by_one and bool(self.patterns) and self.flow.batch_size is None


@dataclass(slots=True)
class Claimed:
    rows: Sequence[Any] = ()  # in the order to run them
    more: int = 0  # how many more such claims would find work now, up to the request's `helpers`
    retry_in: float | None = None  # seconds until a rate limit, or the wait for a full batch, is over
    overtaken: list[int] = field(default_factory=list)  # earlier events that must be fanned out before these may run


# A time as seconds since 1970, and back, without losing a microsecond.
_Seconds = construct("to_seconds", Float())
_Time = construct("from_seconds")

_PAUSED = exists().where(handlers.c.id == bindparam("handler"), handlers.c.paused)
_DUE = (
    select(deliveries)
    .where(
        d.handler_id == bindparam("handler"),
        READY,
        UNCLAIMED,
        tuple_(*QUEUE_ORDER)
        > tuple_(
            bindparam("after_priority", type_=Integer),
            _Time(bindparam("after_due", type_=Float)),
            bindparam("after_subject", type_=BigInteger),
        ),
        d.priority <= bindparam("level"),
        ~_PAUSED,
    )
    .order_by(*QUEUE_ORDER)
    .limit(bindparam("size", type_=Integer))
)
_CLAIMING = (
    update(deliveries)
    .values(claim=bindparam("token"), process_id=bindparam("process"), counted=bindparam("count_it"))
    .returning(
        d.priority, _Seconds(d.due_at), d.subject, d.failures, d.crashes, d.strikes, d.key, seconds_since(d.due_at)
    )
)
_CLAIM = Statement(_CLAIMING.where(taken_by(_DUE)))
# The state is spelt so that the index of ready work is not chosen.
_CLAIM_ONE = Statement(_CLAIMING.where(THESE, d.state.concat("") == "ready", UNCLAIMED, ~_PAUSED))
_BEHIND = (
    select(deliveries)
    .where(keys.in_line(d, bindparam("handler")), d.key == bindparam("line"), d.subject > bindparam("after"))
    .order_by(d.subject)
    .limit(bindparam("size", type_=Integer))
)
_CLAIM_BEHIND = Statement(
    _CLAIMING.values(state=constant(State.READY)).where(
        taken_by(_BEHIND), d.state == constant(State.BLOCKED), d.priority <= bindparam("level")
    )
)
_RELEASE = Statement(update(deliveries).where(THESE).values(RELEASED))
_waits = _DUE.with_only_columns(seconds_since(d.due_at).label("waited")).subquery()
_GATHERED = Statement(select(func.count(), func.max(_waits.c.waited)))


def claim(connection: Connection, request: Request) -> Claimed:
    """Claim due deliveries, within the handler's limits. If `flow.exclusive`, the caller must have its lock."""
    flow, handler_id = request.flow, request.lane.handler_id
    size = request.size
    if flow.concurrency is not None:
        free = flow.concurrency - limits.running(connection, handler_id)
        if free <= 0:
            return Claimed()
        size = size if request.one_by_one else min(size, free)
    window = limits.Window(connection, handler_id, flow.rate) if flow.rate else None
    if window:
        if window.room == 0:
            return Claimed(retry_in=window.opens_in)
        size = size if flow.batch_size else min(size, window.room)
    if flow.batch_wait:
        gathered, waited = _GATHERED.rows(connection, **_scan(request, request.after, size))[0]
        if gathered < size and (waited or 0) < flow.batch_wait:
            return Claimed(retry_in=flow.batch_wait - waited if gathered else None)

    found = _take(connection, request, size)
    if flow.keyed and found.rows:
        if request.takes_lines:
            _take_those_behind(connection, request, found, size)
        _keep_in_order(connection, request, found)
    if window and found.rows:
        window.spend(1 if flow.batch_size else len(found.rows))
    return found


def position_of(row: Any) -> Position:
    return tuple(row[:3])


def _scan(request: Request, after: Position, size: int) -> dict[str, Any]:
    handler_id, level = request.lane
    priority, due, subject = (*after, 0)[:3]
    return {
        "handler": handler_id,
        "level": int(level),
        "after_priority": priority,
        "after_due": float(due),
        "after_subject": subject,
        "size": size,
    }


def _take(connection: Connection, request: Request, size: int) -> Claimed:
    owner = _owner(request)
    if request.subject is not None:
        return Claimed(
            _CLAIM_ONE.rows_later(connection, handler=request.lane.handler_id, subjects=[request.subject], **owner)
        )
    rows = _CLAIM.rows_later(connection, **_scan(request, request.after, size), **owner)
    if size > _SMALL_CLAIM:  # counting what is left would read all of these again
        return Claimed(sorted(rows), request.helpers if len(rows) == size else 0)
    left = _GATHERED.scalar(connection, **_scan(request, request.after, size * (request.helpers - 1) + 1))
    return Claimed(sorted(rows), math.ceil(left / size) if len(rows) == size else 0)


def _owner(request: Request) -> dict[str, Any]:
    counted = request.flow.keyed or (request.flow.concurrency is not None and not request.one_by_one)
    return {"token": request.token, "process": request.process_id, "count_it": counted or None}


def _take_those_behind(connection: Connection, request: Request, found: Claimed, size: int) -> None:
    """Fill the claim up with parked deliveries of its own keys, so that a long line does not cost a claim for each."""
    lines = {row.key: row.subject for row in found.rows if row.key is not None}
    if 0 < len(lines) <= _FEW_LINES and (each := (size - len(found.rows)) // len(lines)):
        common = {"handler": request.lane.handler_id, "level": int(request.lane.level), "size": each, **_owner(request)}
        behind = [_CLAIM_BEHIND.rows_later(connection, line=key, after=last, **common) for key, last in lines.items()]
        found.rows = sorted(chain(found.rows, *behind))


def _keep_in_order(connection: Connection, request: Request, found: Claimed) -> None:
    handler_id = request.lane.handler_id
    subjects = [row.subject for row in found.rows]
    # The outbox is read before the deliveries, so an event that moves from one to the other is not missed.
    found.overtaken = fan_out.overtaken(connection, request.patterns, max(subjects)) if request.patterns else []
    if found.overtaken:
        _RELEASE.send(connection, handler=handler_id, subjects=subjects)
        found.rows, found.more = (), 1
    elif parked := keys.park_out_of_turn(
        connection, handler_id, request.token, subjects if request.takes_lines else ()
    ):
        found.rows = [row for row in found.rows if row.subject not in parked]
