"""For tests that really commit: takes every row out of the tables."""

from sqlalchemy import delete

from celerybus.store import tables
from celerybus.store.database import Database


def empty_tables(database: Database) -> None:
    with database.transaction() as connection:
        for table in reversed(tables.metadata.sorted_tables):
            connection.execute(delete(table))
