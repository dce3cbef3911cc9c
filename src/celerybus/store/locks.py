"""Locks that end with their transaction."""

from sqlalchemy import Connection

from celerybus.store.backends.registry import backend_of

# What can be locked. Positive ids are handlers'.
SCHEMA = -1
PRUNING = -2
RESCUE = -3
LIMITS = -1000  # and below: the shared limits


def lock(connection: Connection, what: int, *, shared: bool = False) -> None:
    """It is in force from the next statement on."""
    backend_of(connection).lock(connection, what, shared=shared)
