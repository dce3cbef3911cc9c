"""What becomes of an engine to which a handler's session is routed, by `get_bind` or `bind_arguments`."""

import re
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, Engine, event

from celerybus.model.errors import BusError
from celerybus.store.backends.registry import backend_of
from celerybus.store.callers import Callers

_WRITE = re.compile(r"\s*(?:INSERT|UPDATE|DELETE|MERGE)\b", re.IGNORECASE)


class Route(Enum):
    JOINS = auto()  # its statements run on the handler's connection
    READS = auto()  # it has another role or other settings, which that connection cannot stand in for
    ELSEWHERE = auto()


class Routes:
    def __init__(self, callers: Callers, handlers_engine: Engine) -> None:
        self._callers, self._handlers_engine = callers, handlers_engine
        # Keyed by the dialect object, which an engine shares with its `execution_options()` variants.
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
        if not self._callers.database.is_same_kind(engine.dialect):
            return Route.ELSEWHERE
        with engine.connect() as connection:
            if not self._callers.is_ours(connection):
                return Route.ELSEWHERE
        return Route.JOINS if self._callers.database.is_alike(engine, self._handlers_engine) else Route.READS


def read_only_connection(engine: Engine) -> Connection:
    connection = engine.connect()
    event.listen(connection, "before_cursor_execute", _refuse_write)
    backend_of(connection).make_read_only(connection)  # for writes that do not look like one
    return connection


def _refuse_write(connection: Connection, _cursor: object, statement: str, *_: Any) -> None:
    if _WRITE.match(statement):
        raise BusError(
            f"ctx.session was routed to an engine ({connection.engine.url.set(query={})}) whose role or settings are "
            "not those of the handler's connection, so this write could not commit with the delivery. "
            "Make that engine the bind of session_factory=, or use SET LOCAL on ctx.session."
        )
