"""Ends the transactions of a process that cannot end them itself."""

from sqlalchemy import Connection, text

from celerybus.store.sql import is_sqlite

_TERMINATE = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE application_name = :name AND xact_start IS NOT NULL AND usename = current_user "
    "AND pid != pg_backend_pid() AND pid = coalesce(CAST(:pid AS int), pid)"
)


def application_name(process_id: int) -> str:
    return f"celerybus {process_id}"


def end_transactions(connection: Connection, process_id: int, backend_pid: int | None = None) -> None:
    """A frozen process keeps its row locks, and whoever takes over its work would wait on them."""
    if not is_sqlite(connection):
        connection.execute(_TERMINATE, {"name": application_name(process_id), "pid": backend_pid})
