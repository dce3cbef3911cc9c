"""Makes an application's savepoints part of its transaction on SQLite, so that an emit in one can be rolled back.

This is set up as soon as a bus exists, before its settings say which database it is on.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, event
from sqlalchemy.dialects.sqlite.base import SQLiteDialect

from celerybus.store.backends.sqlite.connections import commits_each_statement, in_transaction

_guarded: WeakKeyDictionary[Any, Callable[[Any, Connection], bool]] = WeakKeyDictionary()


def guard(owner: object, is_ours: Callable[[Any, Connection], bool]) -> None:
    """For as long as `owner` lives, on the connections for which `is_ours(owner, connection)` is true."""
    _guarded[owner] = is_ours


@event.listens_for(SQLiteDialect, "do_execute")
def _begin_before_savepoint(cursor: Any, statement: str, _parameters: object, context: Any) -> None:
    """The driver begins no transaction for a savepoint, whose work would then survive the outer rollback."""
    if statement.startswith("SAVEPOINT ") and context is not None:
        connection = context.root_connection
        if (
            not in_transaction(connection)
            and not commits_each_statement(connection)
            and any(is_ours(owner, connection) for owner, is_ours in list(_guarded.items()))
        ):
            cursor.execute("BEGIN")
