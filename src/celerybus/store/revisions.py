"""Runs the bus's Alembic revisions.

Alembic's own commands keep `op` and `context` in globals and clear them afterwards, which would break an application's
revision that calls `bus.migrate()`. So each of our revisions is given an `op` of its own.
"""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection

if TYPE_CHECKING:
    from alembic.script import ScriptDirectory

VERSION_TABLE = "bus_version"


def scripts() -> "ScriptDirectory":
    from alembic.script import ScriptDirectory

    return ScriptDirectory(Path(__file__).with_name("migrations"))


def run(connection: Connection, since: str | None) -> None:
    _upgrade(since, {}, connection=connection)


def as_sql(url: URL, since: str | None) -> str:
    output = io.StringIO()
    options = {"as_sql": True, "literal_binds": True, "output_buffer": output, "starting_rev": since}
    _upgrade(since, options, url=url, dialect_opts={"paramstyle": "named"})
    return output.getvalue()


def _upgrade(since: str | None, options: dict[str, object], **target: Any) -> None:
    with _quietly():
        from alembic.migration import MigrationContext
        from alembic.operations import Operations

        context = MigrationContext.configure(**target, opts={**options, "version_table": VERSION_TABLE})
        directory = scripts()
        pending = list(directory.iterate_revisions("head", since or "base"))
        for script in reversed(pending):
            vars(script.module)["op"] = Operations(context)
            script.module.upgrade()
        if since is None and context.as_sql:
            context.execute(f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
        context.stamp(directory, "head")


@contextmanager
def _quietly() -> Iterator[None]:
    """At INFO, Alembic tells of its plug-ins and its dialect, which mean nothing in a worker's log."""
    logger = logging.getLogger("alembic")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
