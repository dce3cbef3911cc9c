"""What a kind of database must be able to do on any connection to it, the application's own too."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from sqlalchemy import URL, Connection

from celerybus.store.backends.borrowed import Lender
from celerybus.store.backends.borrowed_database import BorrowedDatabase
from celerybus.store.backends.database import Database
from celerybus.store.backends.errors import Trouble
from celerybus.store.backends.new_event import NewEvent
from celerybus.store.backends.spelling import Spelling


class Backend(ABC):
    """It has no state, and imports no driver until `open`. The defaults suit a database that has one writer."""

    spelling: Spelling

    @abstractmethod
    def own_url(self, url: URL) -> URL:
        """The URL for the bus's own driver, whichever driver the given one was written for."""

    def applications_url(self, own_url: URL) -> URL:
        """The same without the options that only the bus understands."""
        return own_url

    @abstractmethod
    def open(self, own_url: URL, schema: str | None) -> Database: ...

    @abstractmethod
    def borrow(self, lender: Lender, schema: str | None) -> BorrowedDatabase: ...

    @abstractmethod
    def classify(self, error: BaseException) -> Trouble | None:
        """None for an error of another backend's driver."""

    # Work

    @abstractmethod
    def insert_events(self, connection: Connection, new: Sequence[NewEvent]) -> int:
        """The events of one emit, which share their options. Returns how many were stored.

        One whose id or idempotency key is already stored is passed over.
        """

    def lock(self, connection: Connection, what: int, *, shared: bool) -> None:
        """Take a lock that lasts from the next statement to the end of the transaction."""
        return

    def end_transactions(self, connection: Connection, process_id: int, server_pid: int | None = None) -> None:
        """End the transactions of a frozen process, or its one on `server_pid`, so that their row locks are freed."""
        return

    def open_writers(self, connection: Connection, table: str) -> frozenset[str]:
        """The open transactions that may still commit rows to the table, below a `seq` that can already be seen."""
        return frozenset()

    def prefer_indexes(self, connection: Connection) -> None:
        """For the rest of the transaction, whatever the planner's statistics say."""
        return

    def make_read_only(self, connection: Connection) -> None:
        """For a connection that `Database.is_alike` has found to differ from the handlers'."""
        return

    # The tables

    @abstractmethod
    def has_table(self, connection: Connection, name: str) -> bool:
        """Raises no database error, so a caller's transaction stays usable. A BusError if the database is unfit."""

    def lock_tables(self, connection: Connection, names: Collection[str]) -> None:
        """Before an upgrade. Raises `TablesInUse` rather than hold up the workers."""
        return
