"""The transaction in which the tables are upgraded and the handlers recorded."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import TypeVar

from sqlalchemy import Connection, exc

from celerybus.model.errors import BusError
from celerybus.store import outages, schema
from celerybus.store.backends.postgresql import scope
from celerybus.store.backends.sqlite import connections as sqlite
from celerybus.store.callers import Callers
from celerybus.store.database import Database
from celerybus.store.sql import quoted_name, quoted_text

T = TypeVar("T")

log = logging.getLogger("celerybus")

_LOST_A_LOCK = ("55P03", "40P01")  # a timeout, a deadlock
_LONGEST_PAUSE = 3.0


def migrate(callers: Callers, work: Callable[[Connection], T], hooks: Sequence[Callable[[Connection], object]]) -> T:
    """Do `work`, which upgrades the tables, and call the application's hooks. Gives way to those who hold locks."""
    database = callers.database
    theirs = _in_alembic_revision(callers)
    for tries in count(1):
        try:
            with _joining(theirs) if theirs else database.unhurried() as connection:
                answer = _in_schema(database, connection, work, is_ours=theirs is None)
                if hooks and not theirs and database.schema:
                    _use_applications_schema(database, connection)
                for hook in hooks:
                    hook(connection)
                return answer
        except (schema.TablesInUse, exc.DBAPIError) as error:
            if isinstance(error, exc.DBAPIError) and outages.sqlstate(error) not in _LOST_A_LOCK:
                raise
        if tries % 10 == 3:
            log.warning("The migration is waiting for other transactions to let go of the tables.")
        time.sleep(min(0.2 * tries, _LONGEST_PAUSE))
    raise AssertionError


def _in_schema(database: Database, connection: Connection, work: Callable[[Connection], T], *, is_ours: bool) -> T:
    if database.is_sqlite:
        return work(connection)
    with nullcontext() if is_ours else scope.within(connection, _for_migration(database)):
        if database.schema:
            schema.create_schema(connection, database.schema)
        answer = work(connection)
        database.home = scope.find_home(connection)
    return answer


def _for_migration(database: Database) -> scope.Scope:
    with database.transaction(writes=False) as own:
        path = own.exec_driver_sql("SHOW search_path").scalar_one()
    return scope.scope_of({"search_path": quoted_text(path), "statement_timeout": "'0'", "lock_timeout": "'0'"})


def _use_applications_schema(database: Database, connection: Connection) -> None:
    chosen = database.url.query.get("schema")
    path = quoted_name(str(chosen)) if chosen else "DEFAULT"
    connection.exec_driver_sql(f"SET LOCAL search_path TO {path}", execution_options={"no_parameters": True})


def _in_alembic_revision(callers: Callers) -> Connection | None:
    """The connection of the application's revision that is calling us. Another would wait for its locks."""
    try:
        context = sys.modules["alembic.op"].get_context()
    except (KeyError, NameError, AttributeError):
        return None
    if context.as_sql:
        raise BusError("bus.migrate() needs the database. For offline SQL, use `celerybus -A app migrate --sql`.")
    connection: Connection = context.connection
    if connection.closed or not callers.is_ours(connection):
        return None
    if callers.database.is_sqlite:
        return connection if sqlite.in_transaction(connection) else None
    if scope.commits_each_statement(connection):
        return None
    with callers.database.transaction(writes=False) as own:
        # Tables that another role made would not be the bus's to use.
        roles = {each.exec_driver_sql("SELECT current_user").scalar() for each in (own, connection)}
    return connection if len(roles) == 1 else None


@contextmanager
def _joining(connection: Connection) -> Iterator[Connection]:
    with connection.begin_nested():
        yield connection
