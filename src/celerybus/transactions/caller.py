"""The transactions of application code: the one that it passes as `session=`, or else one made for a single call."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sqlalchemy import Connection

from celerybus.store.callers import Callers
from celerybus.store.events import NewEvent
from celerybus.store.wake_ups import Lane
from celerybus.transactions.base import Transaction, WakeUps

T = TypeVar("T")


class CallerTransaction(Transaction):
    """That of a SQLAlchemy session or connection. Its owner commits it."""

    def __init__(self, callers: Callers, wake_ups: WakeUps, session: object) -> None:
        self._callers, self._wake_ups = callers, wake_ups
        self._connection = callers.connection_of(session)

    def run(self, work: Callable[[Connection], T]) -> T:
        with self._callers.as_the_bus(self._connection):
            return work(self._connection)

    def wake_after_commit(self, lane: Lane) -> None:
        self._wake_ups.after_commit(self._connection, lane)

    def emit_at_once(self, new: Sequence[NewEvent]) -> bool:
        return not new or self._callers.database.emit_at_once(new, self._connection)


class OwnTransaction(Transaction):
    """For a call that was given no session: what it runs is committed at once."""

    def __init__(self, callers: Callers, wake_ups: WakeUps, *, writes: bool = True) -> None:
        self._callers, self._wake_ups, self._writes = callers, wake_ups, writes

    def run(self, work: Callable[[Connection], T]) -> T:
        with self._callers.own_transaction(writes=self._writes) as connection:
            return work(connection)

    def wake_after_commit(self, lane: Lane) -> None:
        self._wake_ups.later(lane)

    def emit_at_once(self, new: Sequence[NewEvent]) -> bool:
        return not new or (self._callers.is_prepared and self._callers.database.emit_at_once(new))

    async def aemit_at_once(self, event: NewEvent) -> bool:
        return self._callers.is_prepared and await self._callers.database.aemit_at_once(event)
