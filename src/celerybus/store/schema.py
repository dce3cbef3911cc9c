"""Creating, upgrading and checking the tables."""

from sqlalchemy import Connection, text

from celerybus.model.errors import BusError
from celerybus.store import locks, revisions, tables
from celerybus.store.backends.registry import backend_of
from celerybus.store.database import Database
from celerybus.store.revisions import VERSION_TABLE as VERSION_TABLE

# Listed here so that an emit can check the version without importing Alembic.
REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007", "0008", "0009", "0010", "0011", "0012", "0013")

_VERSION = text(f"SELECT version_num FROM {VERSION_TABLE}")


def _version(connection: Connection) -> str | None:
    """Raises no database error, so it leaves a caller's transaction usable."""
    if not backend_of(connection).has_table(connection, VERSION_TABLE):
        return None
    version: str | None = connection.scalar(_VERSION)
    if version is not None and version not in REVISIONS:
        raise BusError(
            f"The database was made by a newer release of celerybus (version {version!r} of the tables; "
            f"this release knows {REVISIONS[-1]!r}). Upgrade celerybus. Nothing was changed."
        )
    return version


def is_current(connection: Connection) -> bool:
    return _version(connection) == REVISIONS[-1]


def require_current(connection: Connection) -> None:
    if not is_current(connection):
        raise BusError("The bus's tables are missing or out of date. Run `celerybus -A app migrate`.")


def upgrade(connection: Connection) -> None:
    """In the connection's transaction, which must be the writer already if the database has only one."""
    locks.lock(connection, locks.SCHEMA)
    version = _version(connection)
    if version != REVISIONS[-1]:
        if version is not None:
            backend_of(connection).lock_tables(connection, tables.metadata.tables)
        revisions.run(connection, version)


def upgrade_sql(database: Database, since: str | None = None) -> str:
    """The DDL that takes an empty database, or tables of the version `since`, to the current version."""
    if since is not None and since not in REVISIONS:
        raise BusError(
            f"{since!r} is not a version of the tables. `SELECT version_num FROM {VERSION_TABLE}` shows the "
            f"database's, which is one of {', '.join(REVISIONS)}."
        )
    opening = database.script_opening(is_first=since is None)
    steps = revisions.as_sql(database.url, since)
    return "".join(f"{statement};\n\n" for statement in opening) + f"{steps}COMMIT;\n"


def include_object(item: object, name: str | None, kind: str, reflected: bool, compare_to: object) -> bool:
    """For Alembic's `context.configure(include_object=...)`: autogenerate then leaves the bus's tables alone."""
    return not (
        kind == "table" and compare_to is None and reflected and name in (VERSION_TABLE, *tables.metadata.tables)
    )
