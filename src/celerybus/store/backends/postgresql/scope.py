"""Runs the bus's statements on someone else's PostgreSQL connection, whatever role and settings they have chosen.

Their settings are put aside on the server and put back afterwards, all within the transaction, so poolers are safe.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Connection, exc

from celerybus.store.backends.postgresql import tuning
from celerybus.store.backends.postgresql.spelling import quoted_name, quoted_text
from celerybus.store.backends.schema_maps import untranslated
from celerybus.store.backends.statements import is_idle, run_plain

_ASIDE = "celerybus.settings_aside"


class Scope(NamedTuple):
    enter: str
    leave: str


def scope_of(settings: Mapping[str, str]) -> Scope:
    """`settings` gives an SQL expression for each name."""
    theirs = ", ".join(f"current_setting('{name}')" for name in settings)
    ours = ", ".join(f"set_config('{name}', {value}, true)" for name, value in settings.items())
    again = ", ".join(f"set_config('{name}', aside[{at}], true)" for at, name in enumerate(settings, 1))
    return Scope(
        f"SELECT set_config('{_ASIDE}', CAST(ARRAY[{theirs}] AS text), true), {ours}",
        f"SELECT {again} FROM CAST(current_setting('{_ASIDE}') AS text[]) AS aside",
    )


def search_path_of(schema: str) -> str:
    return f"{quoted_name(schema)}, pg_temp"  # unless it is named, the temporary schema comes first


@dataclass(frozen=True)
class Home:
    """Where the bus's tables are, and who may use them. A field is None until it is known."""

    schema: str | None = None
    role: str | None = None
    table_id: int | None = None

    @cached_property
    def _settings(self) -> dict[str, str]:
        role = "'none'"  # that is, the user who logged in
        if self.role and self.table_id:
            ours = quoted_text(self.role)
            role = (
                f"CASE WHEN has_table_privilege(session_user, CAST({self.table_id} AS oid), 'INSERT') THEN 'none' "
                f"WHEN pg_has_role(session_user, {ours}, 'MEMBER') THEN {ours} ELSE current_setting('role') END"
            )
        path = {"search_path": quoted_text(search_path_of(self.schema))} if self.schema else {}
        return {"role": role, **path, "DateStyle": "'ISO'"}

    @cached_property
    def for_callers(self) -> Scope:
        """For an emit in a caller's transaction. It keeps the application's timeouts, which guard requests."""
        return scope_of(self._settings)

    @cached_property
    def for_callers_in_utf8(self) -> Scope:
        return scope_of({**self._settings, "client_encoding": "'UTF8'"})

    @cached_property
    def handlers_settings(self) -> dict[str, str]:
        return {**self._settings, **{name: quoted_text(value) for name, value in tuning.IN_HANDLER.items()}}

    @cached_property
    def for_handlers(self) -> Scope:
        return scope_of(self.handlers_settings)


def find_home(connection: Connection) -> Home:
    """The connection must have the tables' schema first in its search path."""
    query = "SELECT current_schema(), current_user, CAST(CAST(to_regclass('bus_events') AS oid) AS bigint)"
    return Home(*connection.exec_driver_sql(query).one())


def commits_each_statement(connection: Connection) -> bool:
    adapted: Any = connection.connection.dbapi_connection
    return bool(getattr(adapted, "autocommit", False)) and is_idle(connection.connection.driver_connection)


@contextmanager
def within(connection: Connection, scope: Scope) -> Iterator[None]:
    """On an application's connection. One that commits each statement gets a transaction, for the settings' sake."""
    alone = commits_each_statement(connection)
    try:
        run_plain(connection, ["BEGIN", scope.enter] if alone else [scope.enter])
        with untranslated(connection):
            yield
    except BaseException:
        if not connection.invalidated:
            with suppress(exc.SQLAlchemyError):  # the transaction has failed, and its rollback restores the settings
                run_plain(connection, ["ROLLBACK" if alone else scope.leave])
        raise
    run_plain(connection, ["COMMIT" if alone else scope.leave])
