"""The emits, notifications and starts that an async handler has not awaited. They wait here for the commit."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction

from celerybus.store.backends.scanning import SavepointCommand
from celerybus.transactions.base import Write


class _Waiting(NamedTuple):
    number: int
    within: SessionTransaction
    write: Write[object]


class DeferredWrites:
    """The database has not seen them, so each rollback is repeated here: the session's, the connection's and SQL's."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._waiting: deque[_Waiting] = deque()
        self._added = 0
        self._committed = 0  # how many had been added at the connection's last commit
        self._savepoints: list[tuple[str, int]] = []  # and at each open savepoint

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __iter__(self) -> Iterator[Write[object]]:
        return (each.write for each in self._waiting)

    def add(self, write: Write[object]) -> None:
        session = self._session
        if not self._added:
            event.listen(session, "after_soft_rollback", self._after_session_rollback)
        within = session.get_nested_transaction() or session.get_transaction() or session.begin()
        self._waiting.append(_Waiting(self._added, within, write))
        self._added += 1

    def take_first(self) -> Write[object]:
        return self._waiting.popleft().write

    def clear(self) -> None:
        self._waiting.clear()

    def after_commit(self) -> None:
        self._committed = self._added
        self._savepoints.clear()

    def after_rollback(self) -> None:
        """The session may have committed without the connection, so its earlier transactions are spared."""
        current = self._session.get_transaction()
        self._keep(lambda each: each.number < self._committed or not _is_in(each.within, current))
        self._savepoints.clear()

    def after_savepoint(self, command: SavepointCommand) -> None:
        names = [name for name, _ in self._savepoints]
        if command.verb == "SAVEPOINT":
            self._savepoints.append((command.name, self._added))
        elif command.name in names:
            latest = len(names) - 1 - names[::-1].index(command.name)
            if command.verb == "ROLLBACK":
                self._keep(lambda each: each.number < self._savepoints[latest][1])
                latest += 1  # the savepoint itself stays open
            del self._savepoints[latest:]

    def _after_session_rollback(self, _session: object, undone: SessionTransaction) -> None:
        self._keep(lambda each: not _is_in(each.within, undone))

    def _keep(self, survives: Callable[[_Waiting], bool]) -> None:
        self._waiting = deque(filter(survives, self._waiting))


def _is_in(inner: SessionTransaction | None, outer: SessionTransaction | None) -> bool:
    return inner is not None and (inner is outer or _is_in(inner.parent, outer))
