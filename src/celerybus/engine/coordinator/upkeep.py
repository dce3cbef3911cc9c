"""In a worker's main process: keeps the record of subscriptions current, and prunes."""

import time
from collections.abc import Callable, Iterator

from celerybus.engine import troubles
from celerybus.engine.background import BackgroundLoop, log
from celerybus.engine.handler import Registry
from celerybus.store import handlers, pruning
from celerybus.store.database import Database
from celerybus.store.outages import brief

CONFIRM_PERIOD = 10.0

_FIRST_PRUNING, _LONGEST_PRUNE_PERIOD = 60.0, 300.0
_AFTER_FAILED_PRUNING = 10.0


class Subscriptions:
    def __init__(
        self, database: Database, known: Registry, retention: float, on_checked: Callable[[bool], None]
    ) -> None:
        """`on_checked` is told whether the database still has all of the worker's handlers on record."""
        self._database, self._known, self._retention, self._on_checked = database, known, retention, on_checked
        self.background = BackgroundLoop("check of the subscriptions", self._confirm, first_after=CONFIRM_PERIOD)

    def _confirm(self) -> float:
        live = {handler.id: handler.patterns for handler in self._known}
        with self._database.transaction() as connection:
            complete = handlers.confirm(connection, live)
            handlers.confirm_limits(connection, {handler.id: handler.flow for handler in self._known})
            ended = handlers.retire_missing(connection, unseen_for=3 * CONFIRM_PERIOD, retention=self._retention)
        self._on_checked(complete)
        for name, pattern in ended:
            log.warning("The subscription of %s to %s has ended: no worker has it any more.", name, pattern)
        return CONFIRM_PERIOD


class Pruner:
    def __init__(self, database: Database, retention: float) -> None:
        self._database, self._retention = database, retention
        self._period = min(max(self._retention / 2, 1), _LONGEST_PRUNE_PERIOD)
        self._pass: Iterator[object] | None = None
        self.background = BackgroundLoop("pruner", self._prune_a_batch, first_after=min(self._period, _FIRST_PRUNING))

    def _prune_a_batch(self) -> float:
        """Only a whole pass shows that pruning works: the batches before a bad one succeed every time."""
        began = time.monotonic()
        under_way, self._pass = self._pass or pruning.prune(self._database, self._retention), None
        try:
            is_over = next(under_way, None) is None
        except Exception as error:
            log.warning("Pruning will be tried again: %s", brief(error))
            troubles.note("pruning", brief(error))
            return _AFTER_FAILED_PRUNING
        if is_over:
            troubles.clear("pruning")
            return self._period
        self._pass = under_way
        return min((time.monotonic() - began) / 2, 0.5)  # leaves SQLite's lock to others in between
