"""Creating, upgrading and checking the tables."""

import io
from typing import TYPE_CHECKING

from sqlalchemy import Connection, text

from celerybus.errors import BusError
from celerybus.store import locks
from celerybus.store.database import Database
from celerybus.store.sql import is_sqlite

if TYPE_CHECKING:
    from alembic.config import Config

# Listed here so that an emit can check the version without importing Alembic.
REVISIONS = ("0001", "0002", "0003", "0004")
VERSION_TABLE = "bus_version"

_ON_SQLITE = text(f"SELECT name FROM sqlite_master WHERE name = '{VERSION_TABLE}'")
_ON_POSTGRESQL = text(f"SELECT to_regclass('{VERSION_TABLE}')::text")
_VERSION = text(f"SELECT version_num FROM {VERSION_TABLE}")


def is_current(connection: Connection) -> bool:
    """Raises no database error, so it leaves a caller's transaction usable."""
    if not connection.scalar(_ON_SQLITE if is_sqlite(connection) else _ON_POSTGRESQL):
        return False
    version = connection.scalar(_VERSION)
    if version is not None and version not in REVISIONS:
        raise BusError(
            f"The database was made by a newer release of celerybus (version {version!r} of the tables; "
            f"this release knows {REVISIONS[-1]!r}). Upgrade celerybus. Nothing was changed."
        )
    return bool(version == REVISIONS[-1])


def require_current(connection: Connection) -> None:
    if not is_current(connection):
        raise BusError("The bus's tables are missing or out of date. Run `celerybus -A app migrate`.")


def upgrade(connection: Connection) -> None:
    """In the connection's transaction, which on SQLite must already hold the write lock."""
    locks.lock(connection, locks.SCHEMA)
    if not is_current(connection):
        from alembic import command

        command.upgrade(_config(connection=connection), "head")


def upgrade_sql(database: Database) -> str:
    """The DDL that takes an empty database to the current version."""
    from alembic import command

    config = _config(dialect=database.url.get_backend_name())
    config.output_buffer = output = io.StringIO()
    command.upgrade(config, "head", sql=True)
    return output.getvalue()


def _config(**attributes: object) -> "Config":
    from alembic.config import Config

    config = Config(attributes=attributes)
    config.set_main_option("script_location", "celerybus.store:migrations")
    return config
