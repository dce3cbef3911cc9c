"""Keeps a test off the configured database, whichever of the application's engines it goes through."""

from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import URL, Connection, Engine, event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.orm import scoped_session

from celerybus.model.errors import BusError
from celerybus.runtime import Runtime
from celerybus.store.callers import Callers
from celerybus.store.sqlalchemy_internals import before_each_connection, origin_of, repoint
from celerybus.store.urls import database_url
from celerybus.testing.databases import TestDatabase
from celerybus.transactions.sessions import sessionmaker_in

_EXECUTIONS = ("do_execute", "do_executemany", "do_execute_no_params")


class Diversion:
    """Changes engines in place, since the application's modules hold references to them. `undo` changes them back."""

    def __init__(self, runtime: Runtime, database: TestDatabase, undo: ExitStack) -> None:
        self._database, self._undo = database, undo
        self._is_diverted: WeakKeyDictionary[Engine, bool] = WeakKeyDictionary({database.engine: False})
        factory = runtime.session_factory
        bind = None if factory is None else sessionmaker_in(factory).kw.get("bind")
        default = None if bind is None else getattr(bind, "sync_engine", bind).engine
        # With `binds`, the default engine may well be on another database than the bus.
        is_sole = default is not None and not sessionmaker_in(factory).kw.get("binds")
        urls = [runtime.settings.database_url, database.url, default.url if default and is_sole else None]
        self._databases = {_database_of(url) for url in urls} - {None}
        if default is not None:
            self.divert(default, anyway=is_sole)

        undo.enter_context(before_each_connection(self.divert))
        if isinstance(factory, scoped_session):  # its session would carry a connection into the next test
            undo.callback(factory.remove)
        for name in _EXECUTIONS:
            event.listen(DefaultDialect, name, self._refuse_earlier_connection)
            undo.callback(event.remove, DefaultDialect, name, self._refuse_earlier_connection)

    def divert(self, engine: Engine, *, anyway: bool = False) -> bool:
        """Returns whether the engine is now on the test's database."""
        if engine not in self._is_diverted:
            origin = origin_of(engine)
            if origin is None:
                wanted = anyway or _database_of(engine.url) in self._databases
                changes = self._database.stand_in(engine) if wanted else {}
            else:
                changes = {"url": origin.url, "dialect": origin.dialect} if self.divert(origin, anyway=anyway) else {}
            self._is_diverted[engine] = bool(changes)
            if changes:
                self._undo.callback(repoint, engine, repoint(engine, changes))
        return self._is_diverted[engine]

    def _refuse_earlier_connection(self, *args: Any) -> None:
        connection = getattr(args[-1], "root_connection", None)
        if connection is not None and self.divert(connection.engine) and not self._database.has(connection):
            raise BusError(
                "This connection was opened before `testbus` began, so it is not on the test's database. "
                "Have the fixture that opens it take `testbus`, or give it to TestBus(bus, connection)."
            )


class TestCallers(Callers):
    has_one_route = True

    def __init__(self, database: TestDatabase, diversion: Diversion) -> None:
        super().__init__(database)
        self._test_database, self._diversion = database, diversion
        self.is_prepared = True

    def is_ours(self, connection: Connection) -> bool:
        return self._test_database.has(connection)

    def has_engine(self, engine: Engine) -> bool:
        return self._diversion.divert(engine.engine)  # a suite may have bound its sessionmaker to a Connection

    def connection_of(self, session: Any) -> Connection:
        try:
            return super().connection_of(session)
        except BusError as error:
            error.add_note(
                "In a test, the bus is on `testbus.engine`. Bind the session to that, "
                "or put the bus on the session's connection with TestBus(bus, connection)."
            )
            raise


def _database_of(url: URL | str | None) -> tuple[str, str | None] | None:
    """By name alone on PostgreSQL, because a pooler or a replica reaches one database by another address."""
    with suppress(BusError):
        ours = database_url(url)
        return ours.drivername, ours.database
    return None
