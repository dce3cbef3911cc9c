"""What an emit joins, and what a handler works in. The engine and the features know transactions only by these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from sqlalchemy import Connection

from celerybus.store.events import NewEvent
from celerybus.store.wake_ups import Lane

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

T = TypeVar("T")
Result_co = TypeVar("Result_co", covariant=True)


class Write(Protocol[Result_co]):
    """An emit, a notification or the start of a run, checked and ready to be stored."""

    def to(self, connection: Connection) -> tuple[Result_co, Lane | None]:
        """Insert the rows. Returns the caller's answer, and the lane to wake after the commit."""

    def answer_without_database(self) -> Result_co:
        """The answer without asking the database, or a BusError if only the database knows it."""


@runtime_checkable
class Amendment(Protocol):
    """A write that changes or takes back an earlier one, and so must not reach the database before it."""

    def refuse_to_overtake(self, waiting: Write[object]) -> None: ...


class WakeUps(Protocol):
    """How a transaction tells workers of the work that it has added."""

    def later(self, lane: Lane, delay: float = 0.0) -> None: ...
    def after_commit(self, connection: Connection, lane: Lane) -> None: ...


class Transaction(ABC):
    @abstractmethod
    def run(self, work: Callable[[Connection], T]) -> T:
        """Run statements on the bus's tables, whatever role and search path the transaction's owner has set."""

    @abstractmethod
    def wake_after_commit(self, lane: Lane) -> None: ...

    def write(self, write: Write[T]) -> T:
        answer, lane = self.run(write.to)
        if lane is not None:
            self.wake_after_commit(lane)
        return answer

    def emit_at_once(self, new: Sequence[NewEvent]) -> bool:
        """Store the events in one round trip, if this transaction can. After False it is safe to `write` them."""
        return False

    async def aemit_at_once(self, event: NewEvent) -> bool:
        """As `emit_at_once`, but only if that will not block the event loop."""
        return False


class Pager(Protocol):
    """Reads an application's query in the order of a key. A position is a key's values, fit to be stored."""

    def fingerprint(self) -> str:
        """Tells one loop from another, and is the same on every attempt."""

    def refuse_null_keys(self) -> None: ...

    def page(self, after: list[Any] | None, size: int) -> tuple[Sequence[Any], list[Any] | None]:
        """The rows after a position, and the position that they end at: None if there are no more."""


class HandlerTransaction(Transaction):
    """All that a handler does in it commits with the engine's mark, or not at all. It connects only when it must."""

    spans_commits = False  # the handler goes on after a commit, and what it has set on the connection must stay

    @property
    @abstractmethod
    def user_session(self) -> Any:
        """What the handler gets as `ctx.session`."""

    @property
    @abstractmethod
    def touched(self) -> bool:
        """Whether there may be something to commit. If not, the mark can be made together with others."""

    @property
    @abstractmethod
    def met_an_outage(self) -> bool:
        """Whether an outage of the whole database let the handler down, whatever error that turned into."""

    @property
    @abstractmethod
    def lost_server_pid(self) -> int | None:
        """The server's process for a connection that was lost. It may not know yet, and still hold its locks."""

    @property
    def may_block(self) -> bool:
        """Whether an async handler's code is just now on a thread of its own, where its writes need not be deferred."""
        return False

    @abstractmethod
    def pager(self, query: object, key: object) -> Pager:
        """For `ctx.pages`."""

    @abstractmethod
    def flush(self) -> None:
        """Send the changes that the handler's session has kept in memory."""

    @abstractmethod
    def write_at_commit(self, write: Write[object]) -> None:
        """For an async handler's calls that are not awaited. A rollback before then takes the write along."""

    @property
    @abstractmethod
    def waiting_for_commit(self) -> Sequence[Write[object]]:
        """What `write_at_commit` still has."""

    @abstractmethod
    def commit(self, mark: Callable[[Connection], T]) -> T:
        """Run `mark`, and commit. The transaction may be used again afterwards."""

    @abstractmethod
    def roll_back(self) -> None:
        """Undo everything since the last `commit`, what the handler believes it has committed too."""

    @abstractmethod
    def close(self) -> None:
        """Roll back what is not committed, and give the connection up."""

    @abstractmethod
    def cancel_statement(self) -> None:
        """From any thread."""

    @abstractmethod
    def cut(self) -> None:
        """From any thread: make the database end the transaction, and free its locks."""


class ConnectionShare(Protocol):
    """A call's turn at its process's connections."""

    def take(self) -> None:
        """It blocks. An async transaction calls it in its greenlet."""

    def release(self) -> None: ...


class HandlerTransactions(Protocol):
    """Makes the transactions of one process's handlers."""

    def begin(self, share: ConnectionShare | None = None) -> HandlerTransaction: ...
    def begin_async(self, engine: "AsyncEngine", share: ConnectionShare | None) -> HandlerTransaction: ...
    def drop_connections(self) -> None: ...
