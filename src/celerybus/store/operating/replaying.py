"""Giving past events to one subscriber."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, func, select

from celerybus.model.erased import ERASED
from celerybus.model.priorities import delivery_priority
from celerybus.store import attempts, deliveries, fan_out, locks
from celerybus.store.deliveries import d
from celerybus.store.fan_out import Subscription
from celerybus.store.sql import among
from celerybus.store.tables import events, outbox, references

BATCH = 1000
_PAYLOADS_AT_ONCE = 50

e = events.c


class Replay(NamedTuple):
    handler_id: int
    by_name: Mapping[str, Subscription]
    lowest: int
    highest: int
    since: datetime | None
    until: datetime | None
    seqs: Collection[int] | None
    reference: str | None
    missed: bool


def _chosen(replay: Replay, after: int) -> Select[int, str, int]:
    def lacks(column: Any, *where: Any) -> Any:
        return select(column).where(column == e.seq, *where).limit(1).scalar_subquery().is_(None)

    query = select(e.seq, e.name, e.priority).where(
        e.seq.between(max(after + 1, replay.lowest), replay.highest),
        e.name.concat("").in_(list(replay.by_name)),  # spelt so that the walk is along `seq`, once
        lacks(outbox.c.event_seq),  # the fan-out will deliver it, and expects to be the first to
        e.cancelled_at.is_(None),
        e.payload != ERASED,
        lacks(d.subject, d.handler_id == replay.handler_id),
    )
    if replay.since is not None:
        query = query.where(e.created_at >= replay.since)
    if replay.until is not None:
        query = query.where(e.created_at <= replay.until)
    if replay.seqs is not None:
        query = query.where(among(e.seq, replay.seqs))
    if replay.reference is not None:
        query = query.where(e.seq.in_(select(references.c.event_seq).where(references.c.reference == replay.reference)))
    if replay.missed:
        query = query.where(attempts.unhandled(replay.handler_id, e.seq))
    return query


def with_reference(connection: Connection, reference: str) -> Iterator[tuple[int, str]]:
    """The `seq` and payload of each event with this top-level id."""
    seqs = connection.scalars(select(references.c.event_seq).where(references.c.reference == reference)).all()
    for start in range(0, len(seqs), _PAYLOADS_AT_ONCE):
        these = among(e.seq, seqs[start : start + _PAYLOADS_AT_ONCE])
        yield from [(seq, payload) for seq, payload in connection.execute(select(e.seq, e.payload).where(these))]


def count(connection: Connection, replay: Replay) -> int:
    return connection.execute(select(func.count()).select_from(_chosen(replay, 0).subquery())).scalar_one()


def seqs_of(connection: Connection, replay: Replay) -> list[int]:
    return list(connection.scalars(_chosen(replay, 0).order_by(e.seq)))


def next_batch(connection: Connection, replay: Replay, after: int, priority: int | None) -> tuple[int, int | None]:
    """Returns how many deliveries were added, and the `seq` to go on after."""
    locks.lock(connection, locks.PRUNING, shared=True)
    rows = connection.execute(_chosen(replay, after).order_by(e.seq).limit(BATCH)).all()
    keys = fan_out.keys_of(
        connection, {row.seq: [field] for row in rows if (field := replay.by_name[row.name].key_field)}
    )
    by_priority: defaultdict[int, dict[int, str | None]] = defaultdict(dict)
    for seq, name, emitted_with in rows:
        subscription = replay.by_name[name]
        at = priority or delivery_priority(emitted_with, False, subscription.priority)
        by_priority[at][seq] = keys[seq, field] if (field := subscription.key_field) else field
    added = sum(deliveries.add_many(connection, replay.handler_id, at, own) for at, own in by_priority.items())
    return added, rows[-1].seq if len(rows) == BATCH else None
