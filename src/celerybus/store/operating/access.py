"""An operator's transactions."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from sqlalchemy import Connection, exc, select

from celerybus.model.errors import BusError
from celerybus.store import schema
from celerybus.store.backends.registry import backend_of
from celerybus.store.database import Database
from celerybus.store.outages import Trouble, brief, classify
from celerybus.store.sql import now


class Unavailable(BusError):
    """The database cannot be reached, or does not have the bus's tables."""


@contextmanager
def explained(database: Database) -> Iterator[None]:
    try:
        yield
    except exc.SQLAlchemyError as error:
        if classify(error) & (Trouble.OUTAGE | Trouble.DENIED) or type(error) is exc.DatabaseError:
            raise Unavailable(f"Cannot use the database ({database}): {brief(error)}") from None
        raise


class Access:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._checked = False

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[Connection]:
        """Never migrates, and never makes a SQLite file."""
        database = self.database
        if not database.exists():
            raise Unavailable(f"The database ({database}) does not exist. Run `celerybus -A app migrate`.")
        with explained(database), database.unhurried(writes=writes) as connection:
            if not self._checked:
                try:
                    schema.require_current(connection)
                except BusError as error:
                    raise Unavailable(str(error)) from None
                self._checked = True
            backend_of(connection).prefer_indexes(connection)  # every statement here has one
            yield connection


def current_time(connection: Connection) -> datetime:
    return connection.execute(select(now())).scalar_one()
