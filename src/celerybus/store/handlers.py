"""The record of which handlers exist and what they subscribe to, shared by processes with different code."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, delete, exists, select, tuple_, update

from celerybus.model.awaited import Awaited
from celerybus.model.flow import Flow
from celerybus.store import locks, merging, naming, schema, waits
from celerybus.store.naming import Named
from celerybus.store.partitions.labels import fields_of, scheme_of
from celerybus.store.sql import among, now, upsert
from celerybus.store.tables import (
    Kind,
    handlers,
    subscriptions,
)

# How long a live subscriber's dropped pattern still collects events, for a deploy that is rolled back.
DROPPED_PATTERN_GRACE = 300.0


@dataclass(frozen=True, slots=True)
class Description:
    kind: Kind
    name: str
    aliases: tuple[str, ...] = ()
    priority: int | None = None
    patterns: Mapping[str, str | None] = field(default_factory=dict)  # each with its key field
    debounce: float | None = None
    debounce_max: float | None = None
    timetable: str | None = None
    longest_wait: float | None = None
    batch_size: int | None = None
    max_runs: int | None = None
    rate_calls: int | None = None
    flow: Flow = field(default_factory=Flow)
    awaited: Collection[str] = ()  # the events that a workflow's runs may wait for
    cancelling: Collection[Awaited] = ()  # and those that cancel them


def record(connection: Connection, descriptions: Sequence[Description]) -> list[int]:
    """Upgrade the tables and record these handlers, under a lock. Returns their ids."""
    schema.upgrade(connection)
    ids: dict[tuple[Kind, str], int] = {}
    for kind in Kind:
        together = [Named(each.name, each.aliases) for each in descriptions if each.kind is kind]
        owners = naming.owners(connection, kind, together)
        for given in together:
            # The oldest keeps its id, so that the keys given to providers stay the same.
            handler_id, *others = sorted(owners[given.name]) or [
                naming.find_or_add(connection, kind, given.name, together)
            ]
            for other in others:
                merging.merge(connection, kind, other, into=handler_id)
            ids[kind, given.name] = handler_id
        for given in together:
            naming.write(connection, kind, ids[kind, given.name], given)
    return [_describe(connection, ids[each.kind, each.name], each) for each in descriptions]


def _describe(connection: Connection, handler_id: int, given: Description) -> int:
    this = handlers.c.id == handler_id
    connection.execute(
        update(handlers)
        .where(this, handlers.c.timetable.is_distinct_from(given.timetable))
        .values(last_tick=None, timetable_at=now())
    )
    connection.execute(
        update(handlers)
        .where(this)
        .values(
            name=given.name,
            seen_at=now(),
            priority=given.priority,
            debounce=given.debounce,
            debounce_max=given.debounce_max,
            timetable=given.timetable,
            longest_wait=given.longest_wait,
            batch_size=given.batch_size,
            max_runs=given.max_runs,
            rate_calls=given.rate_calls,
            partition_fields=fields_of(given.flow),
            scheme=scheme_of(given.flow),
            scheme_seen_at=now(),
            shared_limit=given.flow.limit and given.flow.limit.name,
        )
    )
    waits.expect(connection, handler_id, given.awaited)
    waits.declare_cancels(connection, handler_id, given.cancelling)
    # Patterns are only added here: a worker with other code may still want the rest.
    for pattern, key_field in given.patterns.items():
        current = {"key_field": key_field, "seen_at": now(), "missing_since": None}
        connection.execute(
            upsert(connection, subscriptions)
            .values(handler_id=handler_id, pattern=pattern, **current)
            .on_conflict_do_update(index_elements=["handler_id", "pattern"], set_=current)
        )
    return handler_id


def confirm(connection: Connection, live: Mapping[int, Collection[str]]) -> bool:
    """Note that a live worker has these handlers and patterns. False if some are no longer recorded."""
    locks.lock(connection, locks.SCHEMA)
    pairs = [(handler_id, pattern) for handler_id, patterns in live.items() for pattern in patterns]
    found = connection.execute(update(handlers).where(among(handlers.c.id, live)).values(seen_at=now())).rowcount
    if pairs:
        found += connection.execute(
            update(subscriptions)
            .where(tuple_(subscriptions.c.handler_id, subscriptions.c.pattern).in_(pairs))
            .values(seen_at=now(), missing_since=None)
        ).rowcount
    return found == len(live) + len(pairs)


def confirm_limits(connection: Connection, live: Mapping[int, Flow]) -> None:
    """Record again whose calls count under each shared limit, in case a deploy that was taken back has changed it."""
    query = select(handlers.c.id, handlers.c.shared_limit).where(among(handlers.c.id, live))
    for handler_id, recorded in connection.execute(query).all():
        limit = live[handler_id].limit
        if (name := limit and limit.name) != recorded:
            connection.execute(update(handlers).where(handlers.c.id == handler_id).values(shared_limit=name))


def retire_missing(connection: Connection, *, unseen_for: float, retention: float) -> list[tuple[str, str]]:
    """End the subscriptions that no worker has had for a long time, counted from when a worker noticed."""
    connection.execute(
        update(subscriptions)
        .where(subscriptions.c.missing_since.is_(None), subscriptions.c.seen_at < now(-unseen_for))
        .values(missing_since=now())
    )
    owner = handlers.c.id == subscriptions.c.handler_id
    dropped = exists().where(owner, handlers.c.seen_at > now(-unseen_for)) & (
        subscriptions.c.missing_since < now(-DROPPED_PATTERN_GRACE)
    )
    # A short retention must not end the subscriptions of a worker that is merely being restarted.
    deleted = subscriptions.c.missing_since < now(-max(retention, DROPPED_PATTERN_GRACE))
    ended = connection.execute(
        delete(subscriptions).where(dropped | deleted).returning(subscriptions.c.handler_id, subscriptions.c.pattern)
    ).all()
    owners = kinds_and_names(connection) if ended else {}
    return [(owners[handler_id][1], pattern) for handler_id, pattern in ended]


def kinds_and_names(connection: Connection) -> dict[int, tuple[str, str]]:
    rows = connection.execute(select(handlers.c.id, handlers.c.kind, handlers.c.name))
    return {row.id: (row.kind, row.name) for row in rows}


def patterns_of(connection: Connection, handler_id: int) -> Sequence[str]:
    return connection.scalars(select(subscriptions.c.pattern).where(subscriptions.c.handler_id == handler_id)).all()
