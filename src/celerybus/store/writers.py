"""The open transactions that may still commit rows to a table, below a `seq` that can already be seen."""

from sqlalchemy import Connection, Table, text

from celerybus.store.sql import is_sqlite

_WRITERS = text(
    "SELECT virtualtransaction FROM pg_locks WHERE relation = to_regclass(:table) AND mode = 'RowExclusiveLock' "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


def of(connection: Connection, table: Table) -> frozenset[str]:
    """SQLite has one writer at a time, so its rows commit in order."""
    return frozenset(() if is_sqlite(connection) else connection.scalars(_WRITERS, {"table": table.name}))
