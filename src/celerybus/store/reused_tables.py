"""For a database that many tests use one after another."""

from sqlalchemy import Connection, delete, update

from celerybus.store import tables
from celerybus.store.database import Database
from celerybus.store.sql import now


def empty_tables(database: Database) -> None:
    with database.transaction() as connection:
        for table in reversed(tables.metadata.sorted_tables):
            connection.execute(delete(table))


def restart_timetables(connection: Connection) -> None:
    """Otherwise jobs would catch up on the ticks since the database was made."""
    connection.execute(update(tables.handlers).values(last_tick=None, timetable_at=now()))
