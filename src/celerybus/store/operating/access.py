"""An operator's transactions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from sqlalchemy import Connection, exc, select

from celerybus.model.errors import BusError
from celerybus.store import schema
from celerybus.store.database import Database
from celerybus.store.outages import brief, is_outage
from celerybus.store.sql import now

# Every statement here has its index, whatever the planner's statistics say.
_OPENING = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"


class Unavailable(BusError):
    """The database cannot be reached, or does not have the bus's tables."""


@contextmanager
def explained(database: Database) -> Iterator[None]:
    try:
        yield
    except exc.SQLAlchemyError as error:
        denied = getattr(getattr(error, "orig", None), "sqlstate", None) == "42501"
        if is_outage(error) or denied or type(error) is exc.DatabaseError:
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
        if database.is_sqlite and not os.path.exists(database.url.database or ""):
            raise Unavailable(f"The database ({database}) does not exist. Run `celerybus -A app migrate`.")
        with explained(database), database.unhurried(writes=writes) as connection:
            if not self._checked:
                try:
                    schema.require_current(connection)
                except BusError as error:
                    raise Unavailable(str(error)) from None
                self._checked = True
            if not database.is_sqlite:
                connection.exec_driver_sql(_OPENING)
            yield connection


def current_time(connection: Connection) -> datetime:
    return connection.execute(select(now())).scalar_one()
