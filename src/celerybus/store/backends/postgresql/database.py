"""A database on a PostgreSQL server."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Engine, exc, text

from celerybus.store.backends.database import PATIENCE, Database
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.new_event import NewEvent
from celerybus.store.backends.postgresql import connections, errors, events, resets, scope, terminating, tuning
from celerybus.store.backends.postgresql.autocommit import Autocommit
from celerybus.store.backends.postgresql.connections import async_engine
from celerybus.store.backends.postgresql.handler_connection import PostgresHandlerConnection
from celerybus.store.backends.postgresql.spelling import quoted_name, quoted_text
from celerybus.store.backends.postgresql.surplus import SurplusCloser

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

_PROBE_PATIENCE = 5.0
_SENT_WITHOUT_WAITING = 8192  # characters, which fit in a socket's buffer
_HAS_SCHEMA = text("SELECT 1 FROM pg_namespace WHERE nspname = :name")
_VERBATIM = {"no_parameters": True}  # a name may have a % in it

# The same for every route to one database, and different for its copies and replicas.
_IDENTITY = "SELECT current_database(), extract(epoch FROM pg_postmaster_start_time())::text"


class PostgresDatabase(Database):
    has_server = True
    has_one_writer = False
    makes_tables_on_first_use = False

    def __init__(self, url: URL) -> None:
        super().__init__(url)
        named = url.query.get("bus_schema") or url.query.get("schema")
        self.schema = str(named) if named else None  # without one, the tables are in the connection's current schema
        self._home: scope.Home | None = None
        # The statements that lead a transaction of the bus's own to the tables.
        path = quoted_text(scope.search_path_of(str(named)))
        self._choose_schema = [f"SELECT set_config('search_path', {path}, true)".encode()] if named else []
        self._autocommit = Autocommit(url, self._choose_schema)

    def _make_engine(self) -> Engine:
        engine = connections.engine(self.url, pool_size=0)
        SurplusCloser(engine)
        return engine

    def async_engine(self, connections: int) -> "AsyncEngine":
        return async_engine(self.url, connections)

    def twin(self) -> Database:
        return PostgresDatabase(self.url)

    def adopt(self, engine: Engine) -> None:
        super().adopt(engine)
        connections.name_connections(engine)
        resets.watch(engine)

    def introduce(self, process_id: int) -> None:
        terminating.own.id = process_id
        self.engine.dispose()

    def close(self) -> None:
        self._autocommit.close()
        super().close()

    def transaction(self, *, writes: bool = True, patience: float = PATIENCE) -> AbstractContextManager[Connection]:
        return self._begin(tuning.OWN_TRANSACTION, patience)

    def contended(self, *, durable: bool = True) -> AbstractContextManager[Connection]:
        return self._begin(tuning.CONTENDED if durable else tuning.CONTENDED_NOT_DURABLE, PATIENCE)

    def unhurried(self, *, writes: bool = True) -> AbstractContextManager[Connection]:
        return self._begin(tuning.UNHURRIED, None)

    @contextmanager
    def _begin(self, settings: bytes, patience: float | None) -> Iterator[Connection]:
        opening = (settings, *self._choose_schema)
        with self.engine.connect() as connection, connections.own_transaction(connection, opening, patience):
            yield connection

    def handler_connection(self, engine: Engine) -> HandlerConnection:
        return PostgresHandlerConnection(engine, self, self.home)

    def emit_at_once(self, new: Sequence[NewEvent], connection: Connection | None = None) -> bool:
        if len(new) > events.MOST_AT_ONCE:
            return False
        has_key = new[0].idempotency_key is not None
        if connection is None:
            statement, given = events.inserting(new, may_repeat=has_key, as_json=len(new) > 1)
            return self._autocommit.count(statement, given) == len(new)
        # These drivers send the three statements together, which makes them one transaction even under autocommit.
        is_split = not connection.dialect.driver.startswith("psycopg") and scope.commits_each_statement(connection)
        if has_key or is_split or isinstance(connection, HandlerConnection):
            return False
        if connections.needs_utf8(connection.connection.driver_connection):  # that takes a round trip of its own
            return False
        statement, given = events.inserting(new, may_repeat=False)
        statement.send_between(connection, *self.home().for_callers, **given)
        return True

    async def aemit_at_once(self, event: NewEvent) -> bool:
        if len(event.payload) + len(event.metadata or "") > _SENT_WITHOUT_WAITING:
            return False
        statement, given = events.inserting([event], may_repeat=event.idempotency_key is not None, as_json=False)
        return await self._autocommit.acount(statement, given) == 1

    def is_reached_by(self, connection: Connection) -> bool:
        if self.url.host and _address(self.url) == _address(connection.engine.url):
            return True
        with self.transaction() as own:  # two routes, such as a pooler and a direct one, may lead to one database
            return own.exec_driver_sql(_IDENTITY).one() == connection.exec_driver_sql(_IDENTITY).one()

    def is_alike(self, engine: Engine, handlers_engine: Engine) -> bool:
        resets.watch(engine)
        # An async handler's connection is the bus's own, whatever engine the sync ones use.
        return _likeness(engine) == (self._own_likeness if engine.dialect.is_async else _likeness(handlers_engine))

    @cached_property
    def _own_likeness(self) -> object:
        with closing(self.twin()) as fresh:
            return _likeness(fresh.engine)

    def is_in_transaction(self, connection: Connection) -> bool:
        return not scope.commits_each_statement(connection)

    def as_the_bus(self, connection: Connection, *, located: bool = True) -> AbstractContextManager[object]:
        home = self.home() if located else self._home or scope.Home(self.schema)
        needs_utf8 = connections.needs_utf8(connection.connection.driver_connection)
        return scope.within(connection, home.for_callers_in_utf8 if needs_utf8 else home.for_callers)

    def locate_tables(self, connection: Connection) -> None:
        self._home = scope.find_home(connection)

    def home(self) -> scope.Home:
        if self._home is None:
            with self.transaction(writes=False) as connection:
                self._home = scope.find_home(connection)
        return self._home

    def can_migrate_on(self, connection: Connection) -> bool:
        if not self.is_in_transaction(connection):
            return False
        with self.transaction(writes=False) as own:  # tables that another role made would not be the bus's to use
            return len({each.exec_driver_sql("SELECT current_user").scalar() for each in (own, connection)}) == 1

    @contextmanager
    def migrating(self, connection: Connection, *, is_own: bool) -> Iterator[None]:
        with nullcontext() if is_own else scope.within(connection, self._for_migration()):
            yield
            self.locate_tables(connection)

    def create_schema(self, connection: Connection) -> None:
        # IF NOT EXISTS would need the right to create one even where it exists.
        if self.schema and not connection.scalar(_HAS_SCHEMA, {"name": self.schema}):
            connection.exec_driver_sql(f"CREATE SCHEMA {quoted_name(self.schema)}", execution_options=_VERBATIM)

    def _for_migration(self) -> scope.Scope:
        with self.transaction(writes=False) as own:
            path = own.exec_driver_sql("SHOW search_path").scalar_one()
        return scope.scope_of({"search_path": quoted_text(path), "statement_timeout": "'0'", "lock_timeout": "'0'"})

    def use_applications_schema(self, connection: Connection) -> None:
        if self.schema:
            chosen = self.url.query.get("schema")
            path = quoted_name(str(chosen)) if chosen else "DEFAULT"
            connection.exec_driver_sql(f"SET LOCAL search_path TO {path}", execution_options=_VERBATIM)

    def script_opening(self, *, is_first: bool) -> list[str]:
        if not self.schema:
            return ["BEGIN"]
        creating = [f"CREATE SCHEMA IF NOT EXISTS {quoted_name(self.schema)}"] * is_first
        return ["BEGIN", *creating, f"SET LOCAL search_path TO {scope.search_path_of(self.schema)}"]

    def takes_writes(self, server_life: str | None = None) -> bool:
        query = f"SELECT current_setting('transaction_read_only') = 'off', {resets.SERVER_LIFE}"
        try:
            with closing(self.twin()) as fresh, fresh.transaction(patience=_PROBE_PATIENCE) as connection:
                is_writable, life = connection.exec_driver_sql(query).one()
        except exc.SQLAlchemyError as error:
            return errors.is_crowded(error)
        return is_writable and server_life in (None, life)

    def cut_new_connections(self) -> None:
        connections.cut_those_being_set_up()

    def was_unreachable(self, since: float) -> bool:
        return max(connections.unreachable_at.get(self.url, -math.inf), terminating.own.ended_at) >= since


def _address(url: URL) -> tuple[Any, ...]:
    return url.host, url.port, url.database, *map(url.query.get, ("host", "hostaddr", "port", "dbname"))


def _likeness(engine: Engine) -> object:
    with engine.connect() as connection:
        return resets.baseline_of(connection.connection).likeness
