"""Sorts a backlog that claims have not come to, and what was sorted by other options before a deploy."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import BigInteger, Connection, Integer, bindparam, or_, select, update

from celerybus.model.flow import Flow
from celerybus.store import locks
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import READY, THESE, UNCLAIMED, d
from celerybus.store.partitions import labels, sorting, turns
from celerybus.store.partitions.turns import t
from celerybus.store.sql import among, now
from celerybus.store.tables import State, deliveries, handlers

_BATCH = 1000
_TURNS_AT_ONCE = 100
# Seconds without a word from a worker that has the recorded options, after which another's options take their place.
_SCHEME_LASTS = 6.0

h = handlers.c

_HAS_TURNS = select(t.id).where(t.handler_id == h.id).order_by(t.scheme).limit(1).scalar_subquery().is_not(None)
_WITH_TURNS = select(h.id).where(among(h.id, "ids"), _HAS_TURNS)
_READY = select(d.subject).where(d.handler_id == h.id, READY, UNCLAIMED).order_by(d.priority)
_WITH_UNSORTED = select(h.id).where(among(h.id, "ids"), _READY.limit(1).scalar_subquery().is_not(None))

_SCHEME = bindparam("ours", type_=BigInteger)
_PREVAIL = (
    update(handlers)
    .where(h.id == bindparam("handler"))
    .where(or_(h.scheme.is_not_distinct_from(_SCHEME), h.scheme_seen_at < now(-_SCHEME_LASTS)))
    .values(scheme=_SCHEME, scheme_seen_at=now(), partition_fields=bindparam("fields"))
)
_OF_HANDLER = select(t.id, t.waiting).where(t.handler_id == bindparam("handler")).limit(_TURNS_AT_ONCE)
_OF_OTHER_SCHEMES = [_OF_HANDLER.where(side).order_by(t.scheme) for side in (t.scheme < _SCHEME, t.scheme > _SCHEME)]
_BEHIND = Statement(
    turns.behind(bindparam("turn", type_=BigInteger), d.subject)
    .with_only_columns(*sorting.TO_SORT)
    .limit(bindparam("size", type_=Integer))
    .with_for_update(skip_locked=True)
)
_RELEASE = Statement(update(deliveries).where(THESE).values(state=State.READY.value, partition_id=None, turn_id=None))


def with_turns(connection: Connection, handler_ids: Collection[int]) -> Sequence[int]:
    return connection.scalars(_WITH_TURNS, {"ids": list(handler_ids)}).all()


def with_unsorted(connection: Connection, handler_ids: Collection[int]) -> Sequence[int]:
    return connection.scalars(_WITH_UNSORTED, {"ids": list(handler_ids)}).all()


def sort_batch(connection: Connection, handler_id: int, flow: Flow) -> bool:
    """Returns whether there may be more."""
    locks.lock(connection, handler_id)
    if rows := sorting.unsorted(connection, handler_id, _BATCH):
        sorting.sort(connection, handler_id, flow, rows)
    return len(rows) == _BATCH


def prevails(connection: Connection, handler_id: int, flow: Flow) -> bool:
    """Whether these options are the ones in force: the last recorded, unless no worker has those."""
    ours = {"handler": handler_id, "ours": labels.scheme_of(flow), "fields": labels.fields_of(flow)}
    return bool(connection.execute(_PREVAIL, ours).rowcount)


def of_other_schemes(connection: Connection, handler_id: int, flow: Flow) -> Sequence[Any]:
    """Some of the turns that were made under other options."""
    ours = {"handler": handler_id, "ours": labels.scheme_of(flow) or -1}
    return [turn for query in _OF_OTHER_SCHEMES for turn in connection.execute(query, ours)]


def sort_again(connection: Connection, handler_id: int, flow: Flow, outdated: Sequence[Any]) -> bool:
    """Move a batch of these turns' deliveries to where they now belong. Returns whether anything changed."""
    locks.lock(connection, handler_id)
    each = max(1, _BATCH // len(outdated))
    found = [_BEHIND.rows_later(connection, handler=handler_id, turn=turn.id, size=each) for turn in outdated]
    rows = [row for some in found for row in some]
    if rows and flow.partitioning:
        sorting.sort(connection, handler_id, flow, rows)
    elif rows:
        _RELEASE.send(connection, handler=handler_id, subjects=[row.subject for row in rows])
    turns.count_out(connection, handler_id, [row.turn_id for row in rows])
    dropped = turns.drop_if_empty(connection, handler_id, [turn.id for turn in outdated])
    return bool(rows or dropped)
