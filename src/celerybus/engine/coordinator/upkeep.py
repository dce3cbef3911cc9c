"""In a worker's main process: keeps the record of subscriptions current, and prunes."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from celerybus.engine import troubles
from celerybus.engine.background import BackgroundLoop, log
from celerybus.store import handlers, pruning
from celerybus.store.outages import brief

if TYPE_CHECKING:
    from celerybus.runtime import Runtime

CONFIRM_PERIOD = 10.0

_FIRST_PRUNING, _LONGEST_PRUNE_PERIOD = 60.0, 300.0
_AFTER_FAILED_PRUNING = 10.0


class Subscriptions:
    def __init__(self, runtime: "Runtime", on_confirmed: Callable[[], None]) -> None:
        self._runtime, self._on_confirmed = runtime, on_confirmed
        self.background = BackgroundLoop("check of the subscriptions", self._confirm, first_after=CONFIRM_PERIOD)

    def _confirm(self) -> float:
        runtime = self._runtime
        live = {handler.id: handler.patterns for handler in runtime.handlers}
        with runtime.database.transaction() as connection:
            complete = handlers.confirm(connection, live)
            ended = handlers.retire_missing(
                connection, unseen_for=3 * CONFIRM_PERIOD, retention=runtime.settings.retention
            )
        if not complete:
            runtime.record()
        self._on_confirmed()
        runtime.wake_up_sender.forget_names()  # a deploy may have renamed some
        for name, pattern in ended:
            log.warning("The subscription of %s to %s has ended: no worker has it any more.", name, pattern)
        return CONFIRM_PERIOD


class Pruner:
    def __init__(self, runtime: "Runtime") -> None:
        self._database, self._retention = runtime.database, runtime.settings.retention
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
