"""Finds the connection on which to write for a caller, and makes sure that it is on the bus's database."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, exc

from celerybus.model.errors import BusError
from celerybus.store import schema
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.database import Database, open_database
from celerybus.store.outages import brief, is_outage
from celerybus.store.sqlalchemy_internals import binds_of


class Callers:
    has_one_route = False  # true in a test, where every engine on the database leads to one connection

    def __init__(self, database: Database) -> None:
        self.database = database
        self._ours: WeakKeyDictionary[Engine, bool] = WeakKeyDictionary()
        self.is_prepared = False  # the tables are known to be current
        self._may_be_undone = False  # the tables were made in a caller's transaction, which may roll back

    def connection_of(self, session: Any) -> Connection:
        connection = session if isinstance(session, Connection) else self._from_session(session)
        if not self.is_ours(connection):
            theirs = connection.engine.url.set(query={}).render_as_string()
            raise BusError(
                f"session= is on another database ({theirs}) than the bus ({self.database}), "
                "so the two could not commit together."
            )
        self.require_tables(connection)
        return connection

    def require_tables(self, connection: Connection) -> None:
        if not self.is_prepared:
            self._check_schema(connection)

    def as_the_bus(self, connection: Connection) -> AbstractContextManager[object]:
        """For our statements on a caller's or a handler's connection."""
        if isinstance(connection, HandlerConnection):
            return connection.as_the_bus()
        return self.database.as_the_bus(connection)

    def _from_session(self, session: Any) -> Connection:
        from sqlalchemy.orm import Session, scoped_session

        if isinstance(session, scoped_session):
            session = session()
        if not isinstance(session, Session):
            kind = type(session).__name__
            hint = " Use the async form, such as `await bus.aemit(...)`." if "async" in kind.lower() else ""
            raise BusError(f"session= takes a SQLAlchemy Session, scoped_session or Connection, not {kind}.{hint}")
        for bind in binds_of(session):
            # Asking the session for a connection opens one, so a bind that is known to be elsewhere is passed over.
            may_be_ours = self._ours.get(bind.engine, self.database.is_same_kind(bind.dialect))
            if may_be_ours and self.is_ours(connection := session.connection(bind_arguments={"bind": bind})):
                return connection
        try:
            return session.connection()
        except exc.UnboundExecutionError:
            raise BusError(f"session= is not bound to the bus's database ({self.database}).") from None

    def is_ours(self, connection: Connection) -> bool:
        known = self._ours.get(connection.engine)
        if known is None:
            known = self._ours[connection.engine] = self._same_database(connection)
        return known

    def has_engine(self, engine: Engine) -> bool:
        if not self.database.is_same_kind(engine.dialect):
            return False
        if not engine.dialect.is_async:
            with engine.connect() as connection:
                return self.is_ours(connection)
        with closing(open_database(engine.url)) as theirs, theirs.engine.connect() as connection:
            return self._same_database(connection)

    def _same_database(self, connection: Connection) -> bool:
        return self.database.is_same_kind(connection.dialect) and self.database.is_reached_by(connection)

    def _check_schema(self, theirs: Connection) -> None:
        if self.database.makes_tables_on_first_use:
            self._make_tables(theirs)
            return
        try:  # only a connection of our own shows the bus's schema: the caller's may have any search path
            with closing(self.database.twin()) as once, once.transaction(writes=False) as own:
                self._locate_tables(own)
        except exc.OperationalError:  # only the application's engine may have a way in, such as by a token
            with self.database.as_the_bus(theirs, located=False):
                self._locate_tables(theirs)

    def _locate_tables(self, connection: Connection) -> None:
        schema.require_current(connection)
        self.database.locate_tables(connection)
        self.is_prepared = True

    def _make_tables(self, connection: Connection) -> None:
        if self.database.is_in_transaction(connection):
            if not schema.is_current(connection):
                self._may_be_undone = True
                schema.upgrade(connection)  # the caller may have the write lock
            if self._may_be_undone:
                return
        elif not schema.is_current(connection):
            with self.database.transaction() as own:
                schema.upgrade(own)
        self.is_prepared = True

    @contextmanager
    def own_transaction(self, *, writes: bool = True) -> Iterator[Connection]:
        """The transaction for a call that was given no session. An outage becomes a BusError."""
        connected = False
        try:
            if not self.is_prepared and self.database.makes_tables_on_first_use:
                with self.database.engine.connect() as connection:
                    self._make_tables(connection)
            with self.database.transaction(writes=writes) as connection:
                if not self.is_prepared:
                    self._locate_tables(connection)
                connected = True
                yield connection
        except exc.SQLAlchemyError as error:
            if connected and not is_outage(error):
                raise
            hint = " If this code has written in a transaction, pass its session=." * ("locked" in brief(error))
            raise BusError(f"The database ({self.database}) is not available: {brief(error)}.{hint}") from error
