"""In a worker's main process: keeps partitions in order where no claim does. It sleeps while there are none."""

import time

from celerybus.engine.background import BackgroundLoop
from celerybus.engine.handler import Handler, Registry
from celerybus.store.database import Database
from celerybus.store.deliveries import Survey
from celerybus.store.partitions import tidying, windows

_PERIOD = 1.0


class Sorter:
    def __init__(self, database: Database, handlers: Registry) -> None:
        self._database, self._handlers = database, handlers
        self._has_partitions = any(handler.flow.partitioning for handler in handlers)
        self._next_look = 0.0
        self.background = BackgroundLoop("sorter of partitions", self._step)
        self._is_wanted = False

    def consider(self, survey: Survey) -> None:
        is_wanted = survey.has_partitions or (self._has_partitions and survey.deliveries_wait)
        if is_wanted and time.monotonic() >= self._next_look:
            self._is_wanted, self._next_look = True, time.monotonic() + _PERIOD
            self.background.poke()

    def _step(self) -> float | None:
        began = time.monotonic()
        if self._is_wanted and self.tidy():
            return time.monotonic() - began  # claims get the handlers' locks for half of the time
        self._is_wanted = False
        return None

    def tidy(self) -> bool:
        """A batch of each task. Returns whether there may be more."""
        by_id = {handler.id: handler for handler in self._handlers}
        with self._database.contended(durable=False) as connection:
            unsorted = tidying.with_unsorted(connection, [each.id for each in by_id.values() if each.flow.partitioning])
            with_turns = tidying.with_turns(connection, by_id)
            has_more = windows.forget_empty(connection)
        for handler_id in unsorted:
            with self._database.contended(durable=False) as connection:
                has_more |= tidying.sort_batch(connection, handler_id, by_id[handler_id].flow)
        for handler_id in with_turns:
            has_more |= self._sort_again(by_id[handler_id])
        return has_more

    def _sort_again(self, handler: Handler) -> bool:
        with self._database.contended(durable=False) as connection:
            prevails = tidying.prevails(connection, handler.id, handler.flow)
            outdated = tidying.of_other_schemes(connection, handler.id, handler.flow) if prevails else ()
        if not outdated:
            return False
        with self._database.contended(durable=False) as connection:
            return tidying.sort_again(connection, handler.id, handler.flow, outdated)
