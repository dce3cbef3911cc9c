"""For tests that really commit: takes every row out of the tables."""

from sqlalchemy import Connection, delete

from celerybus.store import tables


def empty_tables(connection: Connection) -> None:
    for table in reversed(tables.metadata.sorted_tables):
        connection.execute(delete(table))
