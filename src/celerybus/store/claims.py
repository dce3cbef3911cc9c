"""Claiming due deliveries."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from sqlalchemy import BigInteger, Connection, Float, Integer, bindparam, func, select, tuple_, update

from celerybus.model.flow import Flow, Limit
from celerybus.store import fan_out, keys, limits, locks, shared_limits
from celerybus.store.backends.statements import Statement
from celerybus.store.cursors import START, Position
from celerybus.store.deliveries import PAUSED, QUEUE_ORDER, READY, RELEASED, THESE, UNCLAIMED, d
from celerybus.store.partitions import rounds, single, turns
from celerybus.store.sql import constant, construct, in_seconds, seconds_since, taken_by, taken_for_each
from celerybus.store.tables import State, deliveries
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
        return self.one_by_one and bool(self.patterns) and not self.flow.batch_size and not self.flow.partitioning


@dataclass(slots=True)
class Claimed:
    rows: Sequence[Any] = ()  # in the order to run them
    more: int = 0  # how many more such claims would find work now, up to the request's `helpers`
    retry_in: float | None = None  # seconds until a rate limit, or the wait for a full batch, is over
    earlier_events: list[int] = field(default_factory=list)  # that must be fanned out before these may run
    to_wake: Collection[Lane] = ()  # other handlers' lanes, which a shared limit has room for
    spent_at: float | None = None  # when each row was counted against its partition's rate, if each was


_Time = construct("from_seconds")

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
        ~PAUSED,
    )
    .order_by(*QUEUE_ORDER)
    .limit(bindparam("size", type_=Integer))
)
_CLAIMING = (
    update(deliveries)
    .values(claim=bindparam("token"), process_id=bindparam("process"), counted=bindparam("count_it"))
    .returning(
        *(d.priority, in_seconds(d.due_at), d.subject, d.failures, d.crashes, d.strikes, d.key),
        seconds_since(d.due_at),
    )
)
_IN_TURN = _CLAIMING.values(state=constant(State.READY)).returning(d.turn_id, d.partition_id)
_CLAIM_IN_TURNS = Statement(
    _IN_TURN.where(
        taken_for_each("turns", lambda turn: turns.behind(turn, d.subject).limit(bindparam("size", type_=Integer)))
    )
)
_CLAIM_OUT_OF_TURN = Statement(_IN_TURN.values(partition_id=bindparam("partition"), turn_id=None).where(THESE))
_CLAIM = Statement(_CLAIMING.where(taken_by(_DUE)))
# The state is spelt so that the index of ready work is not chosen.
_CLAIM_ONE = Statement(_CLAIMING.where(THESE, d.state.concat("") == "ready", UNCLAIMED, ~PAUSED))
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


def lock(connection: Connection, handler_id: int, flow: Flow) -> None:
    """Take the locks that a claim needs, if any."""
    if flow.exclusive or flow.partitioning:
        locks.lock(connection, handler_id)
    if flow.limit:
        shared_limits.lock(connection, flow.limit)


def claim(connection: Connection, request: Request) -> Claimed:
    """Claim due deliveries, within the handler's limits. The caller must have called `lock`."""
    flow, handler_id = request.flow, request.lane.handler_id
    size = request.size
    free = size if flow.concurrency is None else flow.concurrency - limits.running(connection, handler_id)
    window = limits.window(connection, handler_id, flow.rate) if flow.rate and free > 0 else None
    size = _fitting(request, size, free, window.room if window else size)
    if size == 0:
        return Claimed(retry_in=window.opens_in if window else None)
    found = (
        _within_shared_limit(connection, request, flow.limit, size) if flow.limit else _claim(connection, request, size)
    )
    if window and found.rows:
        window.spend(_calls(flow, len(found.rows)))
        limits.save_window(connection, handler_id, window)
    return found


def _calls(flow: Flow, size: int) -> int:
    return min(size, 1) if flow.batch_size else size


def _fitting(request: Request, size: int, slots: int, calls: int) -> int:
    """How many of so many deliveries fit in what a concurrency and a rate have left."""
    if slots <= 0 or calls <= 0:
        return 0
    return min(size, size if request.one_by_one else slots, size if request.flow.batch_size else calls)


def _within_shared_limit(connection: Connection, request: Request, limit: Limit, size: int) -> Claimed:
    if limit.rate:
        size = _fitting(request, size, size, limit.rate.per_claim)
    share = shared_limits.Share(connection, request.lane.handler_id, limit)
    if fitting := _fitting(request, size, share.slots, share.calls):
        found = _claim(connection, request, fitting)
        share.spend(_calls(request.flow, len(found.rows)))
    else:
        found = Claimed(retry_in=share.retry_in)
        share.wait(1 if request.one_by_one else size, _calls(request.flow, size))
    found.to_wake = share.to_wake
    return found


def _claim(connection: Connection, request: Request, size: int) -> Claimed:
    flow = request.flow
    if flow.partitioning:
        return _in_turns(connection, request, size) if request.subject is None else _out_of_turn(connection, request)
    if flow.batch_wait:
        gathered, waited = _GATHERED.rows(connection, **_scan(request, request.after, size))[0]
        if gathered < size and (waited or 0) < flow.batch_wait:
            return Claimed(retry_in=flow.batch_wait - waited if gathered else None)

    found = _take(connection, request, size)
    if flow.keyed and found.rows:
        if request.takes_lines:
            _take_those_behind(connection, request, found, size)
        _keep_in_order(connection, request, found)
    return found


def _in_turns(connection: Connection, request: Request, size: int) -> Claimed:
    flow = request.flow
    this = rounds.Round(connection, request.lane, flow, size, one_by_one=request.one_by_one)
    alike = defaultdict(list)
    for turn_id, share in this.shares.items():
        alike[share].append(turn_id)
    common = {"handler": request.lane.handler_id, **_owner(request)}
    parts = [_CLAIM_IN_TURNS.rows_later(connection, turns=ids, size=share, **common) for share, ids in alike.items()]
    taken = this.in_order([row for part in parts for row in part])
    found = Claimed(taken, spent_at=this.spent_at)
    if flow.keyed and taken:
        _keep_in_order(connection, request, found)
    has_more, retry_in = this.end(taken, found.rows)
    if has_more or found.more:
        found.more = request.helpers
    else:
        found.retry_in = retry_in
    return found


def _out_of_turn(connection: Connection, request: Request) -> Claimed:
    handler_id, subjects = request.lane.handler_id, [request.subject or 0]
    if (partition := single.admit(connection, handler_id, request.flow, subjects[0])) is None:
        return Claimed()
    given = {"handler": handler_id, "subjects": subjects, "partition": partition.id}
    rows = _CLAIM_OUT_OF_TURN.rows(connection, **given, **_owner(request))
    turns.count_out(connection, handler_id, partition.turns_left)
    return Claimed(rows, spent_at=partition.spent_at)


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
    flow = request.flow
    counted: bool | None = flow.keyed or (flow.concurrency is not None and not request.one_by_one) or None
    if flow.partitioning and flow.partitioning.concurrency:
        counted = not rounds.counts_as_one_call(flow, one_by_one=request.one_by_one)
    return {"token": request.token, "process": request.process_id, "count_it": counted}


def _take_those_behind(connection: Connection, request: Request, found: Claimed, size: int) -> None:
    """Fill the claim up with blocked deliveries of its own keys, so that a long line does not cost a claim for each."""
    lines = {row.key: row.subject for row in found.rows if row.key is not None}
    if 0 < len(lines) <= _FEW_LINES and (each := (size - len(found.rows)) // len(lines)):
        common = {"handler": request.lane.handler_id, "level": int(request.lane.level), "size": each, **_owner(request)}
        behind = [_CLAIM_BEHIND.rows_later(connection, line=key, after=last, **common) for key, last in lines.items()]
        found.rows = sorted(chain(found.rows, *behind))


def _keep_in_order(connection: Connection, request: Request, found: Claimed) -> None:
    handler_id = request.lane.handler_id
    subjects = [row.subject for row in found.rows]
    # The outbox is read before the deliveries, so an event that moves from one to the other is not missed.
    found.earlier_events = (
        fan_out.waiting_before(connection, request.patterns, max(subjects)) if request.patterns else []
    )
    if found.earlier_events:
        _RELEASE.send(connection, handler=handler_id, subjects=subjects)
        found.rows, found.more = (), 1
    elif blocked := keys.block_those_behind(
        connection, handler_id, request.token, subjects if request.takes_lines else ()
    ):
        found.rows = [row for row in found.rows if row.subject not in blocked]
