"""Turns events into deliveries, by the subscriptions that the database records."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    Integer,
    bindparam,
    case,
    delete,
    literal_column,
    null,
    or_,
    select,
    tuple_,
)

from celerybus.model.flow import Flow
from celerybus.model.names import matches, specificity
from celerybus.model.priorities import Priority, delivery_priority, level_of
from celerybus.store import debouncing, deliveries, loading, waits
from celerybus.store.backends.statements import Statement
from celerybus.store.cursors import Position
from celerybus.store.keys import key_of
from celerybus.store.partitions import sorting
from celerybus.store.sql import among, now, one_of, taken_by, upsert
from celerybus.store.tables import handlers, outbox, subscriptions, unwanted, watches
from celerybus.store.wake_ups import Lane

_BATCH = 2000

o = outbox.c


class Fanned(NamedTuple):
    lanes: set[Lane]
    last: tuple[int, int] | None  # where the scan stopped, if it stopped because the batch was full

    @property
    def level(self) -> int:
        """The most urgent level among the lanes."""
        return min((lane.level for lane in self.lanes), default=Priority.LOWEST)


class Subscription(NamedTuple):
    handler_id: int
    pattern: str
    key_field: str | None
    priority: int | None
    debounce: float | None
    debounce_max: float | None


class _Group(NamedTuple):
    subscription: Subscription
    priority: int
    seqs: list[int]


_SUBSCRIPTIONS = select(
    subscriptions.c.handler_id,
    subscriptions.c.pattern,
    subscriptions.c.key_field,
    handlers.c.priority,
    handlers.c.debounce,
    handlers.c.debounce_max,
).join_from(subscriptions, handlers, handlers.c.id == subscriptions.c.handler_id)
# In the same statement, as rows without a handler: what workflows watch for, with its fields if a run is waiting now.
_WATCHES = select(null(), watches.c.name, case((waits.IS_WAITED_FOR, watches.c.fields)), null(), null(), null())
_MAY_MATCH = Statement(
    _SUBSCRIPTIONS.where(one_of(subscriptions.c.pattern, "names") | subscriptions.c.pattern.contains("*")).union_all(
        _WATCHES.where(one_of(watches.c.name, "watched"))
    )
)
# All of them, if they are few. That needs no names, so it can travel with the statement that takes the events.
_FEW = 100
_ALL_IF_FEW = Statement(_SUBSCRIPTIONS.union_all(_WATCHES).limit(literal_column(str(_FEW + 1))))  # so planned once

_TAKEN = (o.event_seq, o.name, o.priority, o.priority_given)
_NEXT = (
    select(outbox)
    .where(
        o.due_at.is_(None),
        tuple_(o.priority, o.event_seq)
        > tuple_(bindparam("after_priority", type_=Integer), bindparam("after_seq", type_=BigInteger)),
        o.priority <= bindparam("up_to"),
    )
    .order_by(o.priority, o.event_seq)
    .limit(bindparam("size", type_=Integer))
)
_TAKE = Statement(delete(outbox).where(taken_by(_NEXT)).returning(*_TAKEN))


def next_batch(
    connection: Connection,
    after: Position,
    up_to: int = Priority.LOWEST,
    size: int = _BATCH,
    partitioned: Mapping[int, Flow] | None = None,
) -> Fanned:
    """Fan out the most urgent events that wait, from a position in the queue up to a priority.

    The deliveries of the `partitioned` subscribers, by id, are sorted as they are made.
    """
    taken = _TAKE.rows_later(connection, after_priority=after[0], after_seq=after[1], up_to=int(up_to), size=size)
    rows = _ALL_IF_FEW.rows_later(connection)  # second, so that it has whatever committed before the events did
    last = max((priority, seq) for seq, _, priority, _ in taken) if len(taken) == size else None
    return Fanned(_deliver(connection, taken, rows if len(rows) <= _FEW else None, partitioned), last)


def waiting_before(connection: Connection, patterns: Collection[str], before: int) -> list[int]:
    """Events that match these patterns and precede the event `before`, but are still waiting to be fanned out."""
    return [seq for (seq,) in _waiting_for(tuple(patterns)).rows(connection, before=before)]


@cache
def _waiting_for(patterns: tuple[str, ...]) -> Statement:
    wanted = or_(False, *(o.name.like(_like(pattern), escape="!") for pattern in patterns))
    query = select(o.event_seq).where(o.event_seq < bindparam("before"), o.due_at.is_(None), wanted)
    return Statement(query.order_by(o.event_seq).limit(_BATCH))


def these(connection: Connection, seqs: list[int]) -> set[Lane]:
    """Fan out the given events, waiting for any other process that is already doing so."""
    chosen = select(outbox).where(among(o.event_seq, seqs)).order_by(o.event_seq)
    return _deliver(
        connection,
        connection.execute(delete(outbox).where(taken_by(chosen, wait=True)).returning(*_TAKEN)).all(),
    )


def _like(pattern: str) -> str:
    return pattern.replace("_", "!_").replace("*", "%")


def subscriptions_to(name: str, recorded: Sequence[Subscription]) -> Collection[Subscription]:
    """The most specific subscription of each subscriber that wants the event."""
    matching = [subscription for subscription in recorded if matches(subscription.pattern, name)]
    matching.sort(key=lambda subscription: specificity(subscription.pattern))
    return {subscription.handler_id: subscription for subscription in matching}.values()


def recorded_subscriptions(connection: Connection) -> list[Subscription]:
    return [Subscription(*row) for row in connection.execute(_SUBSCRIPTIONS)]


def _deliver(
    connection: Connection,
    taken: Sequence[Any],
    rows: Sequence[Any] | None = None,
    partitioned: Mapping[int, Flow] | None = None,
) -> set[Lane]:
    """`rows` are all the subscriptions and watches, if they have been read."""
    if not taken:
        return set()
    alike: defaultdict[tuple[str, int, bool], list[int]] = defaultdict(list)
    for seq, name, priority, priority_given in taken:
        alike[name, priority, priority_given].append(seq)

    partitioned = partitioned or {}
    names = {name for name, _, _ in alike}
    rows = _MAY_MATCH.rows(connection, names=names, watched=names) if rows is None else rows
    recorded = [row for row in rows if row.handler_id is not None]
    watched = [(row.pattern, row.key_field) for row in rows if row.handler_id is None and row.pattern in names]
    plain: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    by_payload: list[_Group] = []
    for (name, priority, priority_given), seqs in sorted(alike.items()):
        wanting = subscriptions_to(name, recorded)
        if not wanting and all(name != each for each, _ in watched):
            _note_unwanted(connection, name, len(seqs))
        for subscription in wanting:
            at = delivery_priority(priority, priority_given, subscription.priority)
            if subscription.key_field is None and subscription.handler_id not in partitioned:
                plain[subscription.handler_id, at] += seqs
            else:
                by_payload.append(_Group(subscription, at, seqs))

    sharing: defaultdict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    for (handler_id, priority), seqs in plain.items():
        sharing[priority, tuple(sorted(seqs))].append(handler_id)
    for (priority, shared), handler_ids in sharing.items():
        deliveries.add_new(connection, handler_ids, priority, shared)
    lanes = {Lane(handler_id, level_of(priority)) for handler_id, priority in plain}
    return lanes | _deliver_by_payload(connection, by_payload, partitioned) | _wake_runs(connection, watched, taken)


def _wake_runs(connection: Connection, watched: list[tuple[str, str | None]], taken: Sequence[Any]) -> set[Lane]:
    awaited: defaultdict[str, set[str]] = defaultdict(set)
    for name, fields in watched:
        if fields is not None:
            awaited[name].add(fields)
    if not awaited:
        return set()
    return waits.wake_for(connection, awaited, {seq: name for seq, name, _, _ in taken if name in awaited})


def _deliver_by_payload(connection: Connection, groups: list[_Group], partitioned: Mapping[int, Flow]) -> set[Lane]:
    """Deliveries that have keys or partitions."""
    fields: defaultdict[int, set[str | None]] = defaultdict(set)
    for subscription, _, seqs in groups:
        for seq in seqs if subscription.key_field is not None else ():
            fields[seq].add(subscription.key_field)
    key_in = keys_of(connection, fields) if fields else {}
    lanes = set()
    # In order of handler, because debouncing and sorting take the handler's lock.
    for handler_id, its_own in groupby(sorted(groups, key=_handler_of), _handler_of):
        to_sort: dict[int, int] = {}  # each one's priority
        their_keys: dict[int, str | None] = {}
        for subscription, priority, seqs in its_own:
            field = subscription.key_field
            keys = {} if field is None else {seq: key_in.get((seq, field)) for seq in seqs}
            if handler_id in partitioned and subscription.debounce is None:
                to_sort |= dict.fromkeys(seqs, priority)
                their_keys |= keys
            else:
                deliveries.add_many(connection, handler_id, priority, dict.fromkeys(seqs) | keys)
            if subscription.debounce is None:
                lanes.add(Lane(handler_id, level_of(priority)))
            else:
                waits_for = subscription.debounce, subscription.debounce_max
                lanes |= debouncing.debounce(connection, handler_id, keys.values(), *waits_for)
        if to_sort:
            sorting.add(connection, handler_id, partitioned[handler_id], to_sort, their_keys)
    return lanes


def _handler_of(group: _Group) -> int:
    return group.subscription.handler_id


def keys_of(
    connection: Connection, fields: Mapping[int, Collection[str | None]]
) -> dict[tuple[int, str | None], str | None]:
    """The key that each of these fields gives each of these events."""
    stored = loading.payloads_of(connection, list(fields))
    return {(seq, field): key_of(payload, field) for seq, payload in stored for field in fields[seq]}


def _note_unwanted(connection: Connection, name: str, count: int) -> None:
    connection.execute(
        upsert(connection, unwanted)
        .values(name=name, events=count, last_at=now())
        .on_conflict_do_update(index_elements=["name"], set_={"events": unwanted.c.events + count, "last_at": now()})
    )
