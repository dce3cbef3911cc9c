"""The record of which handlers exist and what they subscribe to, shared by processes with different code."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, delete, exists, insert, select, tuple_, update

from celerybus.store import locks, schema
from celerybus.store.sql import among, now, upsert
from celerybus.store.tables import (
    SUBJECTS,
    Kind,
    attempts,
    deliveries,
    handlers,
    names,
    packs,
    places,
    subscriptions,
    wake_ups,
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


def record(connection: Connection, descriptions: Sequence[Description]) -> list[int]:
    """Upgrade the tables and record these handlers, under a lock. Returns their ids."""
    schema.upgrade(connection)
    return [_record(connection, description) for description in descriptions]


def find(connection: Connection, kind: Kind, name: str) -> int | None:
    query = select(names.c.handler_id).where(names.c.kind == kind, names.c.name == name)
    found: int | None = connection.scalar(query)
    return found


def find_or_add(connection: Connection, kind: Kind, name: str, aliases: Sequence[str] = ()) -> int:
    for candidate in (name, *aliases):
        if (found := find(connection, kind, candidate)) is not None:
            return found
    added: int = connection.execute(insert(handlers).values(kind=kind, name=name).returning(handlers.c.id)).scalar_one()
    naming = upsert(connection, names).values(kind=kind, name=name, handler_id=added).on_conflict_do_nothing()
    if connection.scalar(naming.returning(names.c.handler_id)) is None:
        connection.execute(delete(handlers).where(handlers.c.id == added))  # another process was quicker
        return find_or_add(connection, kind, name)
    return added


def _record(connection: Connection, given: Description) -> int:
    # The oldest name keeps its id, so that the keys given to providers stay the same.
    known = connection.scalars(
        select(names.c.handler_id).where(names.c.kind == given.kind, names.c.name.in_([given.name, *given.aliases]))
    ).all()
    handler_id: int = min(known) if known else find_or_add(connection, given.kind, given.name)
    for other in set(known) - {handler_id}:
        _merge(connection, given.kind, other, into=handler_id)
    for name in (given.name, *given.aliases):
        naming = upsert(connection, names).values(kind=given.kind, name=name, handler_id=handler_id)
        connection.execute(naming.on_conflict_do_nothing())

    this = handlers.c.id == handler_id
    connection.execute(
        update(handlers).where(this, handlers.c.timetable != (given.timetable or "")).values(last_tick=None)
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
        )
    )
    # Patterns are only added here: a worker with other code may still want the rest.
    for pattern, key_field in given.patterns.items():
        current = {"key_field": key_field, "seen_at": now(), "missing_since": None}
        connection.execute(
            upsert(connection, subscriptions)
            .values(handler_id=handler_id, pattern=pattern, **current)
            .on_conflict_do_update(index_elements=["handler_id", "pattern"], set_=current)
        )
    return handler_id


def _merge(connection: Connection, kind: Kind, former: int, *, into: int) -> None:
    """For an alias that was added after both names had been in use."""
    locks.lock(connection, former)
    twin = deliveries.alias()
    doubled = exists().where(twin.c.handler_id == into, twin.c.subject == deliveries.c.subject)
    connection.execute(delete(deliveries).where(deliveries.c.handler_id == former, doubled))
    connection.execute(
        update(deliveries)
        .where(deliveries.c.handler_id == former)
        .values(handler_id=into, claim=None, process_id=None, counted=None)
    )
    for table in (names, attempts, packs, SUBJECTS[kind]):
        if "handler_id" in table.c:
            connection.execute(update(table).where(table.c.handler_id == former).values(handler_id=into))
    for table in (subscriptions, places, wake_ups):
        connection.execute(delete(table).where(table.c.handler_id == former))
    connection.execute(delete(handlers).where(handlers.c.id == former))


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
