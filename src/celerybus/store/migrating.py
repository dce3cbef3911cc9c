"""The transaction in which the tables are upgraded and the handlers recorded."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

from sqlalchemy import Connection, exc

from celerybus.model.errors import BusError
from celerybus.store import locks
from celerybus.store.backends.errors import TablesInUse
from celerybus.store.callers import Callers
from celerybus.store.outages import Trouble, classify

T = TypeVar("T")

log = logging.getLogger("celerybus")

_LONGEST_PAUSE = 3.0


def migrate(callers: Callers, work: Callable[[Connection], T], hooks: Sequence[Callable[[Connection], object]]) -> T:
    """Do `work`, which upgrades the tables, and call the application's hooks. Retries while tables are locked."""
    database = callers.database
    theirs = _in_alembic_revision(callers)
    for tries in count(1):
        try:
            with _joining(theirs) if theirs else database.unhurried() as connection:
                with database.migrating(connection, is_own=theirs is None):
                    locks.lock(connection, locks.SCHEMA)
                    database.create_schema(connection)
                    answer = work(connection)
                if hooks and not theirs:
                    database.use_applications_schema(connection)
                for hook in hooks:
                    hook(connection)
                return answer
        except (TablesInUse, exc.DBAPIError) as error:
            if isinstance(error, exc.DBAPIError) and Trouble.LOST_A_LOCK not in classify(error):
                raise
        if tries % 10 == 3:
            log.warning("The migration is waiting for other transactions to let go of the tables.")
        time.sleep(min(0.2 * tries, _LONGEST_PAUSE))
    raise AssertionError


def _in_alembic_revision(callers: Callers) -> Connection | None:
    """The connection of the application's revision that is calling us. A second connection would wait for its locks."""
    try:
        context = sys.modules["alembic.op"].get_context()
    except (KeyError, NameError, AttributeError):
        return None
    if context.as_sql:
        raise BusError("bus.migrate() needs the database. For offline SQL, use `celerybus -A app migrate --sql`.")
    connection: Connection = context.connection
    is_usable = not connection.closed and callers.is_ours(connection) and callers.database.can_migrate_on(connection)
    return connection if is_usable else None


@contextmanager
def _joining(connection: Connection) -> Iterator[Connection]:
    with connection.begin_nested():
        yield connection
