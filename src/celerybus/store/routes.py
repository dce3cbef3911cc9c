"""What becomes of an engine to which a handler's session is routed, by `get_bind` or `bind_arguments`."""

import re
from contextlib import closing
from enum import Enum, auto
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, Engine, event

from celerybus.model.errors import BusError
from celerybus.store.backends.postgresql import resets
from celerybus.store.callers import Callers
from celerybus.store.database import Database

_WRITE = re.compile(r"\s*(?:INSERT|UPDATE|DELETE|MERGE)\b", re.IGNORECASE)


class Route(Enum):
    JOINS = auto()  # its statements run on the handler's connection
    READS = auto()  # it has another role or other settings, which that connection cannot stand in for
    ELSEWHERE = auto()


class Routes:
    def __init__(self, callers: Callers, handlers_engine: Engine) -> None:
        self._callers, self._handlers_engine = callers, handlers_engine
        # By dialect, because an engine's variants with other options share it.
        self._known: WeakKeyDictionary[Dialect, Route] = WeakKeyDictionary()

    def of(self, engine: Engine) -> Route:
        if self._callers.has_one_route:
            return Route.JOINS if self._callers.has_engine(engine) else Route.ELSEWHERE
        if engine.dialect not in self._known:
            self._known[engine.dialect] = self._find(engine)
        return self._known[engine.dialect]

    def _find(self, engine: Engine) -> Route:
        if engine.dialect is self._handlers_engine.dialect:
            return Route.JOINS
        if engine.dialect.name != self._handlers_engine.dialect.name:
            return Route.ELSEWHERE
        with engine.connect() as connection:
            if not self._callers.is_ours(connection):
                return Route.ELSEWHERE
        if self._callers.database.is_sqlite:
            return Route.JOINS
        resets.watch(engine)
        return Route.JOINS if _likeness(engine) == self._likeness_for(engine) else Route.READS

    def _likeness_for(self, engine: Engine) -> object:
        """An async handler's connection is the bus's own, whatever engine the sync ones use."""
        return self._own_likeness if engine.dialect.is_async else _likeness(self._handlers_engine)

    @cached_property
    def _own_likeness(self) -> object:
        with closing(Database(self._callers.database.url)) as fresh:
            return _likeness(fresh.engine)


def _likeness(engine: Engine) -> object:
    with engine.connect() as connection:
        return resets.baseline_of(connection.connection).likeness


def read_only_connection(engine: Engine) -> Connection:
    connection = engine.connect()
    if getattr(connection.connection.dbapi_connection, "autocommit", False):
        connection.execution_options(isolation_level="READ COMMITTED")
    event.listen(connection, "before_cursor_execute", _refuse_write)
    return connection.execution_options(postgresql_readonly=True)  # for writes that do not look like one


def _refuse_write(connection: Connection, _cursor: object, statement: str, *_: Any) -> None:
    if _WRITE.match(statement):
        raise BusError(
            f"ctx.session was routed to an engine ({connection.engine.url.set(query={})}) whose role or settings are "
            "not those of the handler's connection, so this write could not commit with the delivery. "
            "Make that engine the bind of session_factory=, or use SET LOCAL on ctx.session."
        )
