"""SQLite as a backend. It has one writer at a time, so it needs no locks of the bus's, and rows commit in order."""

from collections.abc import Sequence
from operator import itemgetter

from sqlalchemy import URL, Connection, text

from celerybus.model.erased import erased_key
from celerybus.store.backends.base import Backend
from celerybus.store.backends.borrowed import Lender
from celerybus.store.backends.borrowed_database import BorrowedDatabase
from celerybus.store.backends.errors import Trouble
from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.new_event import COLUMNS, INTO_EVENTS, INTO_OUTBOX, NewEvent
from celerybus.store.backends.spelling import clock
from celerybus.store.backends.sqlite import connections, errors
from celerybus.store.backends.sqlite.database import SqliteDatabase
from celerybus.store.backends.sqlite.spelling import SPELLING

_ADD_EVENT = f"{INTO_EVENTS} VALUES ({'?, ' * len(COLUMNS)}{SPELLING.time_in.format('?')}) ON CONFLICT DO NOTHING"
_ADD_TO_OUTBOX = (
    f"{INTO_OUTBOX} SELECT seq, name, priority, ?, coalesce(created_at + ?, nullif(max(?, created_at), created_at)) "
    "FROM bus_events WHERE id = ?"
)
_ADD_REFERENCE = "INSERT INTO bus_references SELECT ?, seq FROM bus_events WHERE id = ?"
_HAS_KEY = "SELECT 1 FROM bus_events WHERE name = ? AND idempotency_key = ?"
_HAS_TABLE = text("SELECT 1 FROM sqlite_master WHERE name = :name")
_columns_of = itemgetter(*COLUMNS.values())


class _Borrowed(BorrowedDatabase, SqliteDatabase):
    def __init__(self, lender: Lender) -> None:
        super().__init__(lender, commits_each_statement=connections.commits_each_statement(lender.connection))
        if not connections.in_transaction(lender.connection):
            lender.run("BEGIN")  # the driver would wait for the first write, and a savepoint is not one


class SqliteBackend(Backend):
    spelling = SPELLING

    def own_url(self, url: URL) -> URL:
        return url.set(drivername="sqlite", database=connections.file_named_by(url), query={})

    def open(self, own_url: URL, schema: str | None) -> SqliteDatabase:
        return SqliteDatabase(own_url)

    def borrow(self, lender: Lender, schema: str | None) -> BorrowedDatabase:
        return _Borrowed(lender)

    def classify(self, error: BaseException) -> Trouble | None:
        return errors.classify(error)

    def insert_events(self, connection: Connection, new: Sequence[NewEvent]) -> int:
        run = connection.exec_driver_sql
        # The three statements must commit together, even where the caller's would each commit alone.
        wraps = connections.commits_each_statement(connection) and not isinstance(connection, HandlerConnection)
        try:
            if wraps:
                run("BEGIN IMMEDIATE")
            if (key := new[0].idempotency_key) and run(_HAS_KEY, (new[0].name, erased_key(key))).first():
                return 0
            run(_ADD_EVENT, [(*_columns_of(event), clock.offset) for event in new])
            if found := [(reference, event.id) for event in new for reference in event.references]:
                run(_ADD_REFERENCE, found)
            waiting = [(event.priority_given, event.delay, event.at, event.id) for event in new]
            stored = run(_ADD_TO_OUTBOX, waiting).rowcount
            if wraps:
                run("COMMIT")
        finally:
            if wraps and not connection.invalidated and connections.in_transaction(connection):
                run("ROLLBACK")
        return stored

    def has_table(self, connection: Connection, name: str) -> bool:
        return bool(connection.scalar(_HAS_TABLE, {"name": name}))


BACKEND = SqliteBackend()
