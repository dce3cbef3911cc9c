"""Locks that end with their transaction. SQLite needs none: it has one writer."""

from sqlalchemy import Connection, text

from celerybus.store.backends.statements import Statement
from celerybus.store.sql import is_sqlite

_SPACE = 0x62757321  # "bus!", to stay clear of the application's own advisory locks
_EXCLUSIVE = Statement(text(f"SELECT pg_advisory_xact_lock({_SPACE}, :id)"))
_SHARED = Statement(text(f"SELECT pg_advisory_xact_lock_shared({_SPACE}, :id)"))

# Positive ids are handlers'.
SCHEMA = -1
PRUNING = -2
RESCUE = -3


def lock(connection: Connection, what: int, *, shared: bool = False) -> None:
    """It is held from the next statement on."""
    if not is_sqlite(connection):
        (_SHARED if shared else _EXCLUSIVE).send(connection, id=what)
