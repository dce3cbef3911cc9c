"""The two kinds of database that a test runs on: a temporary file, or a transaction that is rolled back."""

from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from celerybus.store import schema
from celerybus.store.backends.borrowed_database import BorrowedDatabase
from celerybus.store.backends.temporary import TemporaryDatabase

TestDatabase = TemporaryDatabase | BorrowedDatabase


def temporary_database(folder: str) -> TemporaryDatabase:
    path = Path(folder, "test.db")
    path.write_bytes(_empty_tables())
    return TemporaryDatabase(path)


@cache
def _empty_tables() -> bytes:
    """Migrating takes far longer than copying."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "empty.db")
        with closing(TemporaryDatabase(path)) as database, database.transaction() as connection:
            schema.upgrade(connection)
        return path.read_bytes()
