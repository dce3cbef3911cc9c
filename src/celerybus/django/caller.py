"""The transaction that application code has open on Django's connection. Without one, each call commits alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from django.core.exceptions import SynchronousOnlyOperation
from django.db import transaction
from sqlalchemy import Connection

from celerybus.django import internals
from celerybus.django.databases import as_django_errors
from celerybus.django.internals import Wrapper
from celerybus.model.errors import BusError
from celerybus.store.backends.foreign import ForeignKind
from celerybus.store.callers import Callers
from celerybus.store.events import NewEvent
from celerybus.store.wake_ups import Lane
from celerybus.transactions.base import Transaction, WakeUps

T = TypeVar("T")


class DjangoCaller(Transaction):
    def __init__(
        self,
        wrapper: Wrapper,
        kind: ForeignKind,
        callers: Callers,
        wake_ups: WakeUps | None,
        check: Callable[[Connection], None],
        *,
        writes: bool,
    ) -> None:
        """`check` raises if the bus's tables cannot be used on the connection."""
        self._wrapper, self._kind, self._callers, self._wake_ups = wrapper, kind, callers, wake_ups
        self._check, self._writes = check, writes

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            driver = internals.driver_connection(self._wrapper)
        except SynchronousOnlyOperation:
            raise BusError("In async code, use the async form, such as `await bus.aemit(...)`.") from None
        with as_django_errors(self._wrapper), self._kind.visit(driver) as connection:
            self._check(connection)
            yield connection

    def run(self, work: Callable[[Connection], T]) -> T:
        with self._connection() as connection:
            # With a server, `as_the_bus` begins a transaction where there is none.
            must_begin = self._writes and not self._callers.database.has_server and self._wrapper.get_autocommit()
            together = transaction.atomic(self._wrapper.alias) if must_begin else nullcontext()
            with together, self._callers.as_the_bus(connection):
                return work(connection)

    def emit_at_once(self, new: Sequence[NewEvent]) -> bool:
        if not new:
            return True
        with self._connection() as connection:
            return self._callers.database.emit_at_once(new, connection)

    def wake_after_commit(self, lane: Lane) -> None:
        if self._wake_ups is None:
            return
        wake = partial(self._wake_ups.later, lane)
        if internals.is_in_atomic(self._wrapper):
            self._wrapper.on_commit(wake)
        else:  # under AUTOCOMMIT = False this is too early, and a worker finds the work a moment later by itself
            wake()
