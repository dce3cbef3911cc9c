"""One database: its engines, and the bus's own transactions on it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import URL, Connection, Dialect, Engine

from celerybus.model import forks
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.new_event import NewEvent
from celerybus.store.backends.schema_maps import untranslated

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

PATIENCE = 15.0  # seconds to wait for a server's answer


class Database(ABC):
    has_server: bool  # its connections can be lost, or go silent
    has_one_writer: bool  # while one transaction writes, all other writers wait
    makes_tables_on_first_use: bool  # an emit need not wait for `migrate`

    def __init__(self, url: URL) -> None:
        self.url = url

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string()

    # Engines

    @cached_property
    def engine(self) -> Engine:
        """It never waits for a connection: a heartbeat must not queue behind handlers."""
        return self._make_engine()

    @abstractmethod
    def _make_engine(self) -> Engine: ...

    @abstractmethod
    def async_engine(self, connections: int) -> "AsyncEngine": ...

    @abstractmethod
    def twin(self) -> "Database":
        """The same database and schema, on connections of its own."""

    def adopt(self, engine: Engine) -> None:
        """Prepare an application's engine for handlers."""
        renew_after_fork(engine)

    def introduce(self, process_id: int) -> None:
        """Name this process's connections from now on, so that `Backend.end_transactions` finds them."""
        return

    def close(self) -> None:
        if "engine" in vars(self):
            self.engine.dispose()

    # Transactions

    @abstractmethod
    def transaction(self, *, writes: bool = True, patience: float = PATIENCE) -> AbstractContextManager[Connection]:
        """A short transaction of the engine's own, in which no statement waits for long."""

    def contended(self, *, durable: bool = True) -> AbstractContextManager[Connection]:
        """One whose locks other workers wait for, so it is ended soon if its process stands still.

        Unless it is `durable`, its commit does not wait for the disk. A later commit that waits makes it last too.
        """
        return self.transaction()

    @abstractmethod
    def unhurried(self, *, writes: bool = True) -> AbstractContextManager[Connection]:
        """A transaction for an operator's request or a migration, which may scan and may take its time."""

    def heartbeat_transaction(self, patience: float) -> AbstractContextManager[Connection]:
        """One that other writers must not starve."""
        return self.transaction(patience=patience)

    @abstractmethod
    def handler_connection(self, engine: Engine) -> HandlerConnection:
        """From this or another engine on the database."""

    def emit_at_once(self, new: Sequence[NewEvent], connection: Connection | None = None) -> bool:
        """`Backend.insert_events` in one round trip: in a caller's transaction, or else in one that commits.

        False if that was not possible, or not all are known to be stored. It is then safe to insert them as usual.
        """
        return False

    async def aemit_at_once(self, event: NewEvent) -> bool:
        """As `emit_at_once` in a transaction that commits, but only where that will not block the event loop."""
        return False

    # An application's connections

    def is_same_kind(self, dialect: Dialect) -> bool:
        return dialect.name == self.url.get_backend_name()

    @abstractmethod
    def is_reached_by(self, connection: Connection) -> bool:
        """For a connection of the same kind."""

    def is_alike(self, engine: Engine, handlers_engine: Engine) -> bool:
        """Whether a statement means the same on both of these engines on the database: role, settings and all."""
        return True

    @abstractmethod
    def is_in_transaction(self, connection: Connection) -> bool:
        """Whether the connection's next statement belongs to a transaction that its owner ends."""

    def as_the_bus(self, connection: Connection, *, located: bool = True) -> AbstractContextManager[object]:
        """For the bus's statements on a caller's connection. Before `locate_tables`, pass `located=False`."""
        return untranslated(connection)

    def locate_tables(self, connection: Connection) -> None:
        """Remember where this connection finds the tables, so that `as_the_bus` leads other connections there."""
        return

    # Migrating

    def can_migrate_on(self, connection: Connection) -> bool:
        """Whether the bus's tables may be upgraded in the transaction of an application's own migration."""
        return self.is_in_transaction(connection)

    def migrating(self, connection: Connection, *, is_own: bool) -> AbstractContextManager[object]:
        """Around an upgrade, in an `unhurried` transaction or, if not `is_own`, in the application's."""
        return nullcontext()

    def create_schema(self, connection: Connection) -> None:
        """The one that the settings name for the bus's tables, unless it exists."""
        return

    def use_applications_schema(self, connection: Connection) -> None:
        """For the rest of an `unhurried` transaction."""
        return

    @abstractmethod
    def script_opening(self, *, is_first: bool) -> list[str]:
        """The statements that begin a migration script."""

    def purge_unused_space(self) -> bool:
        """Clear erased text out of the files, unless that is a server's task. False if they were in use."""
        return True

    # Health

    def exists(self) -> bool:
        """False if connecting would create the database."""
        return True

    @abstractmethod
    def takes_writes(self, server_life: str | None = None) -> bool:
        """Asks on a new connection. With `server_life`, it must also be that server, not restarted since."""

    def cut_new_connections(self) -> None:  # noqa: B027
        """From any thread, once the server has gone silent: end those that are still being set up."""

    def was_unreachable(self, since: float) -> bool:
        """Whether any part of this process, such as its heartbeat, has been cut off since that monotonic time."""
        return False


def renew_after_fork(engine: Engine) -> Engine:
    forks.in_child_of(engine, _start_new_pool)
    return engine


def _start_new_pool(engine: Engine) -> None:
    forks.leave_to_parent(engine.pool)
    engine.dispose(close=False)
