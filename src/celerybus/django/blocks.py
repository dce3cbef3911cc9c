"""The atomic() blocks that are open in a handler's transaction, and what their rollback must take along.

A handler's threads and tasks share one connection, and so one stack of savepoints. Which of those a piece of code is
inside is told by its context.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

from celerybus.transactions.base import Write

T = TypeVar("T")

_inside: ContextVar[tuple[str, ...]] = ContextVar("celerybus savepoints", default=())


class Waiting(Generic[T]):
    """What waits for the commit, each with the savepoints in which it was asked for."""

    def __init__(self) -> None:
        self._entries: list[tuple[tuple[str, ...], T]] = []

    def __bool__(self) -> bool:
        return bool(self._entries)

    def items(self) -> list[T]:
        return [item for _, item in self._entries]

    def add(self, item: T) -> None:
        self._entries.append((_inside.get(), item))

    def take_first(self) -> T:
        return self._entries.pop(0)[1]

    def undo(self, savepoint: str) -> None:
        for entry in [entry for entry in self._entries if savepoint in entry[0]]:
            self._entries.remove(entry)  # in place, since another thread may be adding


class Blocks:
    def __init__(self) -> None:
        self._open: list[str] = []
        self.callbacks: Waiting[Callable[[], object]] = Waiting()
        self.writes: Waiting[Write[object]] = Waiting()
        self.failure: BaseException | None = None  # of a statement, unless a block has been rolled back since

    @property
    def is_in_anothers(self) -> bool:
        """Whether a statement would now land in a block that the running code is not inside."""
        return bool(self._open) and self._open[-1] not in _inside.get()

    def enter(self, savepoint: str) -> None:
        self._open.append(savepoint)
        _inside.set((*_inside.get(), savepoint))

    def leave(self, savepoint: str) -> None:
        if savepoint in self._open:
            del self._open[self._open.index(savepoint) :]
        _inside.set(tuple(name for name in _inside.get() if name in self._open))

    def undo(self, savepoint: str) -> None:
        self.failure = None
        self.callbacks.undo(savepoint)
        self.writes.undo(savepoint)

    def after_commit(self) -> None:
        self._open.clear()  # `transaction.savepoint()` makes one that nothing need ever release
