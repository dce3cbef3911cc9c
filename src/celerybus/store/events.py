"""Storing events, and finding earlier ones."""

from collections.abc import Sequence

from sqlalchemy import Connection, exc, func, select

from celerybus.model.erased import erased_key
from celerybus.store.backends.new_event import NewEvent as NewEvent
from celerybus.store.backends.registry import backend_of
from celerybus.store.tables import events


def insert(connection: Connection, new: Sequence[NewEvent]) -> int:
    """The events of one emit, which share their options. Returns how many were stored: not one whose key is taken."""
    try:
        return backend_of(connection).insert_events(connection, new)
    except exc.StatementError as error:
        error.hide_parameters = True  # a payload may hold a secret
        raise


def id_for_key(connection: Connection, name: str, key: str) -> str | None:
    named, stored = select(events.c.id).where(events.c.name == name), events.c.idempotency_key
    found: str | None = connection.scalar(named.where(stored == key))
    return found or connection.scalar(named.where(stored == erased_key(key)))


def count_circling(connection: Connection, first_id: str) -> int:
    return connection.execute(select(func.count()).where(events.c.circling_from == first_id)).scalar_one()
