"""Creating, upgrading and checking the tables."""

import random

from sqlalchemy import Connection, exc, text

from celerybus.model.errors import BusError
from celerybus.store import locks, outages, revisions, tables
from celerybus.store.backends.postgresql import scope
from celerybus.store.database import Database
from celerybus.store.revisions import VERSION_TABLE as VERSION_TABLE
from celerybus.store.sql import is_sqlite, quoted_name

# Listed here so that an emit can check the version without importing Alembic.
REVISIONS = ("0001", "0002", "0003", "0004")

_ON_SQLITE = text(f"SELECT name FROM sqlite_master WHERE name = '{VERSION_TABLE}'")
_ON_POSTGRESQL = text(
    "SELECT current_schema(), current_setting('server_encoding'), (SELECT nspname FROM pg_namespace "
    f"WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('{VERSION_TABLE}')))"
)
_VERSION = text(f"SELECT version_num FROM {VERSION_TABLE}")
_UNICODE = ("UTF8", "SQL_ASCII")  # the second stores whatever bytes it is given

# Well under the second after which PostgreSQL looks for a deadlock, so that it is never a worker that is chosen.
_BRIEFLY = scope.scope_of({"statement_timeout": "'400ms'"})
_CANCELLED = "57014"


class TablesInUse(Exception):
    """The upgrade could not lock the tables promptly. Its transaction must be rolled back, and tried again."""


def _version(connection: Connection) -> str | None:
    """Raises no database error, so it leaves a caller's transaction usable."""
    if not (connection.scalar(_ON_SQLITE) if is_sqlite(connection) else _is_in_current_schema(connection)):
        return None
    version: str | None = connection.scalar(_VERSION)
    if version is not None and version not in REVISIONS:
        raise BusError(
            f"The database was made by a newer release of celerybus (version {version!r} of the tables; "
            f"this release knows {REVISIONS[-1]!r}). Upgrade celerybus. Nothing was changed."
        )
    return version


def _is_in_current_schema(connection: Connection) -> bool:
    current, encoding, found = connection.execute(_ON_POSTGRESQL).one()
    if encoding not in _UNICODE:
        raise BusError(
            f"The database's encoding is {encoding}, which cannot store every payload and error. "
            "celerybus needs a database that was created with ENCODING 'UTF8'."
        )
    if found not in (None, current):
        raise BusError(
            f"The connection's schema is {current!r}, but its search path finds a bus's tables in {found!r}. "
            f"Set bus_schema = {found!r} if they are this application's, or bus_schema = {current!r} to keep apart."
        )
    return found is not None


def is_current(connection: Connection) -> bool:
    return _version(connection) == REVISIONS[-1]


def require_current(connection: Connection) -> None:
    if not is_current(connection):
        raise BusError("The bus's tables are missing or out of date. Run `celerybus -A app migrate`.")


def create_schema(connection: Connection, name: str) -> None:
    """IF NOT EXISTS would need the right to create one even where it exists."""
    locks.lock(connection, locks.SCHEMA)
    if not connection.scalar(text("SELECT 1 FROM pg_namespace WHERE nspname = :name"), {"name": name}):
        connection.exec_driver_sql(f"CREATE SCHEMA {quoted_name(name)}", execution_options={"no_parameters": True})


def upgrade(connection: Connection) -> None:
    """In the connection's transaction, which on SQLite must already hold the write lock."""
    locks.lock(connection, locks.SCHEMA)
    version = _version(connection)
    if version != REVISIONS[-1]:
        if version is not None and not is_sqlite(connection):
            _lock_tables(connection)
        revisions.run(connection, version)


def _lock_tables(connection: Connection) -> None:
    """All at once or not at all: everyone queues behind a lock that is being waited for."""
    present = text("SELECT name FROM unnest(CAST(:names AS text[])) AS name WHERE to_regclass(name) IS NOT NULL")
    names = list(connection.scalars(present, {"names": list(tables.metadata.tables)}))
    random.shuffle(names)  # workers take them in several orders, so any one order could lose every time
    lock = f"LOCK TABLE {', '.join(names)} IN {{}} EXCLUSIVE MODE"
    connection.exec_driver_sql(lock.format("SHARE UPDATE"))  # this holds up no worker, and makes autovacuum give way
    try:
        with scope.within(connection, _BRIEFLY):
            connection.exec_driver_sql(lock.format("ACCESS"))
    except exc.DBAPIError as error:
        if outages.sqlstate(error) == _CANCELLED:
            raise TablesInUse from None
        raise
    connection.exec_driver_sql("SET LOCAL lock_timeout = '200ms'")  # for any other lock, while we hold these


def upgrade_sql(database: Database, since: str | None = None) -> str:
    """The DDL that takes an empty database, or tables of the version `since`, to the current version."""
    if since is not None and since not in REVISIONS:
        raise BusError(
            f"{since!r} is not a version of the tables. `SELECT version_num FROM {VERSION_TABLE}` shows the "
            f"database's, which is one of {', '.join(REVISIONS)}."
        )
    opening = ["BEGIN IMMEDIATE" if database.is_sqlite else "BEGIN"]
    if database.schema:
        opening += [f"CREATE SCHEMA IF NOT EXISTS {quoted_name(database.schema)}"] * (since is None)
        opening += [f"SET LOCAL search_path TO {scope.search_path_of(database.schema)}"]
    steps = revisions.as_sql(database.url.get_backend_name(), since)
    return "".join(f"{statement};\n\n" for statement in opening) + f"{steps}COMMIT;\n"


def include_object(item: object, name: str | None, kind: str, reflected: bool, compare_to: object) -> bool:
    """For Alembic's `context.configure(include_object=...)`: autogenerate then leaves the bus's tables alone."""
    return not (
        kind == "table" and compare_to is None and reflected and name in (VERSION_TABLE, *tables.metadata.tables)
    )
