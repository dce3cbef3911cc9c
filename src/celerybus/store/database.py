"""The bus's database: its engines and its own transactions."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine, PoolProxiedConnection, exc

from celerybus.store import outages
from celerybus.store.backends.postgresql import scope, terminating, tuning
from celerybus.store.backends.sqlite import connections as sqlite
from celerybus.store.sql import quoted_text
from celerybus.store.urls import read_url

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

    from celerybus.store.backends.handler_connection import HandlerConnection

PATIENCE = 15.0
_PROBE_PATIENCE = 5.0


class Database:
    def __init__(self, url: object, schema: str | None = None) -> None:
        """`Database(another.url)` is the same database, with the same schema, on connections of its own."""
        self.url = read_url(url)
        self.is_sqlite = self.url.drivername == "sqlite"
        if schema and not self.is_sqlite:
            self.url = self.url.update_query_dict({"bus_schema": schema})

    @cached_property
    def schema(self) -> str | None:
        """The one that the settings name. Without it, the tables are in the connection's current schema."""
        named = self.url.query.get("bus_schema") or self.url.query.get("schema")
        return str(named) if named else None

    @cached_property
    def choose_schema(self) -> tuple[bytes, ...]:
        """What a transaction of ours must run first."""
        if self.schema is None:
            return ()
        return (f"SELECT set_config('search_path', {quoted_text(scope.search_path_of(self.schema))}, true)".encode(),)

    @cached_property
    def home(self) -> scope.Home:
        with self.transaction(writes=False) as connection:
            return scope.find_home(connection)

    @cached_property
    def _at_hand(self) -> dict[int, PoolProxiedConnection]:
        return {}  # by process id, so that a forked child leaves its parent's alone

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string()

    @cached_property
    def engine(self) -> Engine:
        if self.is_sqlite:
            return sqlite.engine(self.url)
        from celerybus.store.backends.postgresql import connections as postgres

        # Never waits for a connection: a heartbeat must not queue behind handlers.
        return postgres.engine(self.url, max_overflow=-1)

    @cached_property
    def autocommit(self) -> Engine:
        """PostgreSQL only: for a single statement, which then takes a single round trip."""
        from celerybus.store.backends.postgresql import connections as postgres

        return postgres.engine(self.url, isolation_level="AUTOCOMMIT", pool_reset_on_return=None, max_overflow=5)

    def take_autocommit(self) -> PoolProxiedConnection:
        try:
            return self._at_hand.pop(os.getpid())
        except KeyError:
            return self.autocommit.raw_connection()

    def keep_autocommit(self, connection: PoolProxiedConnection) -> None:
        """One stays at hand, because a trip to the pool is a tenth of an emit's time."""
        if self._at_hand.setdefault(os.getpid(), connection) is not connection:
            connection.close()

    def async_engine(self, connections: int) -> "AsyncEngine":
        if self.is_sqlite:
            return sqlite.async_engine(self.url, connections)
        from celerybus.store.backends.postgresql import connections as postgres

        return postgres.async_engine(self.url, connections)

    @contextmanager
    def transaction(self, *, writes: bool = True, patience: float = PATIENCE) -> Iterator[Connection]:
        """A short transaction of the engine's own, in which no statement waits for long."""
        if self.is_sqlite:
            with self.unhurried(writes=writes) as connection:
                yield connection
        else:
            from celerybus.store.backends.postgresql import connections as postgres

            opening = (tuning.OWN_TRANSACTION, *self.choose_schema)
            with self.engine.connect() as connection, postgres.own_transaction(connection, opening, patience):
                yield connection

    @contextmanager
    def unhurried(self, *, writes: bool = True) -> Iterator[Connection]:
        """A transaction for an operator's request, which may scan and may take its time."""
        if self.is_sqlite:
            with self.engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        else:
            from celerybus.store.backends.postgresql import connections as postgres

            opening = (tuning.UNHURRIED, *self.choose_schema)
            with self.engine.connect() as connection, postgres.own_transaction(connection, opening, None):
                yield connection

    def handler_connection(self, engine: Engine) -> "HandlerConnection":
        """A connection for a handler, from this or another engine on the database."""
        if self.is_sqlite:
            from celerybus.store.backends.sqlite.handler_connection import SqliteHandlerConnection

            return SqliteHandlerConnection(engine, self)
        from celerybus.store.backends.postgresql.handler_connection import PostgresHandlerConnection

        return PostgresHandlerConnection(engine, self)

    def takes_writes(self, server_life: str | None = None) -> bool:
        """Asks on a new connection. With `server_life`, it must also be that server, not restarted since."""
        try:
            if self.is_sqlite:
                with self.engine.connect() as connection:
                    sqlite.try_to_write(connection)
                return True
            from celerybus.store.backends.postgresql import connections as postgres

            with closing(Database(self.url)) as fresh, fresh.transaction(patience=_PROBE_PATIENCE) as connection:
                return postgres.takes_writes(connection, server_life)
        except exc.SQLAlchemyError as error:
            return outages.is_crowded(error)

    def was_unreachable(self, since: float) -> bool:
        """Whether any part of this process, such as its heartbeat, has been cut off since that monotonic time."""
        if self.is_sqlite:
            return False
        from celerybus.store.backends.postgresql import connections as postgres

        return max(postgres.unreachable_at.get(self.url, -math.inf), terminating.own.ended_at) >= since

    def introduce(self, process_id: int) -> None:
        """Name this process's connections from now on, so that another can end them if it freezes."""
        if not self.is_sqlite:
            terminating.own.id = process_id
            self.engine.dispose()

    def adopt(self, engine: Engine) -> None:
        """Prepare an application's engine for handlers."""
        if not self.is_sqlite:
            from celerybus.store.backends.postgresql import connections as postgres
            from celerybus.store.backends.postgresql import resets

            postgres.name_connections(engine)
            resets.watch(engine)

    def close(self) -> None:
        if kept := self._at_hand.pop(os.getpid(), None):
            kept.close()
        for name in ("engine", "autocommit"):
            if name in vars(self):
                getattr(self, name).dispose()
