"""PostgreSQL as a backend."""

from collections.abc import Collection, Sequence

from sqlalchemy import URL, Connection, text

from celerybus.model.errors import BusError
from celerybus.store.backends.base import Backend
from celerybus.store.backends.borrowed import Lender
from celerybus.store.backends.borrowed_database import BorrowedDatabase
from celerybus.store.backends.database import Database
from celerybus.store.backends.errors import Trouble
from celerybus.store.backends.new_event import NewEvent
from celerybus.store.backends.postgresql import errors, events, locks, terminating, tuning, urls
from celerybus.store.backends.postgresql.spelling import SPELLING

_UNICODE = ("UTF8", "SQL_ASCII")  # the second stores whatever bytes it is given
_SCHEMA_OF_TABLE = text(
    "SELECT current_schema(), current_setting('server_encoding'), (SELECT nspname FROM pg_namespace "
    "WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass(:name)))"
)
_WRITERS = text(
    "SELECT virtualtransaction FROM pg_locks WHERE relation = to_regclass(:table) AND mode = 'RowExclusiveLock' "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


class PostgresBackend(Backend):
    spelling = SPELLING

    def own_url(self, url: URL) -> URL:
        return urls.own_url(url)

    def applications_url(self, own_url: URL) -> URL:
        return urls.applications_url(own_url)

    def open(self, own_url: URL, schema: str | None) -> Database:
        from celerybus.store.backends.postgresql.database import PostgresDatabase

        return PostgresDatabase(own_url.update_query_dict({"bus_schema": schema}) if schema else own_url)

    def borrow(self, lender: Lender, schema: str | None) -> BorrowedDatabase:
        from celerybus.store.backends.postgresql.borrowed_database import BorrowedPostgres

        return BorrowedPostgres(lender, schema)

    def classify(self, error: BaseException) -> Trouble:
        return errors.classify(error)

    def insert_events(self, connection: Connection, new: Sequence[NewEvent]) -> int:
        size = events.MOST_AT_ONCE
        chunks = (events.inserting(new[at : at + size], may_repeat=True) for at in range(0, len(new), size))
        return sum(statement.count(connection, **given) for statement, given in chunks)

    def lock(self, connection: Connection, what: int, *, shared: bool) -> None:
        locks.lock(connection, what, shared=shared)

    def end_transactions(self, connection: Connection, process_id: int, server_pid: int | None = None) -> None:
        terminating.end_transactions(connection, process_id, server_pid)

    def open_writers(self, connection: Connection, table: str) -> frozenset[str]:
        return frozenset(connection.scalars(_WRITERS, {"table": table}))

    def prefer_indexes(self, connection: Connection) -> None:
        connection.exec_driver_sql(tuning.PREFER_INDEXES)

    def make_read_only(self, connection: Connection) -> None:
        if getattr(connection.connection.dbapi_connection, "autocommit", False):
            connection.execution_options(isolation_level="READ COMMITTED")
        connection.execution_options(postgresql_readonly=True)

    def has_table(self, connection: Connection, name: str) -> bool:
        current, encoding, found = connection.execute(_SCHEMA_OF_TABLE, {"name": name}).one()
        if encoding not in _UNICODE:
            raise BusError(
                f"The database's encoding is {encoding}, which cannot store every payload and error. "
                "celerybus needs a database that was created with ENCODING 'UTF8'."
            )
        if found not in (None, current):
            raise BusError(
                f"The connection's schema is {current!r}, but its search path finds a bus's tables in {found!r}. "
                f"Set bus_schema = {found!r} if they are this application's, or bus_schema = {current!r} to keep apart."
            )
        return found is not None

    def lock_tables(self, connection: Connection, names: Collection[str]) -> None:
        locks.lock_tables(connection, names)


BACKEND = PostgresBackend()
