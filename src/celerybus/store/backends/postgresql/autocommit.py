"""Runs a single statement and commits it in one round trip, straight on the driver: the commonest emit."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from sqlalchemy import URL, Engine, PoolProxiedConnection

from celerybus.model import forks
from celerybus.store.backends.database import PATIENCE
from celerybus.store.backends.postgresql import connections
from celerybus.store.backends.statements import Statement


class Autocommit:
    def __init__(self, url: URL, opening: Sequence[bytes]) -> None:
        """`opening` runs before each statement, in the same transaction."""
        self._url, self._opening = url, opening
        self._at_hand: list[PoolProxiedConnection] = []  # a trip to the pool is a tenth of an emit's time
        forks.in_child_of(self, Autocommit._start_afresh)

    @cached_property
    def _engine(self) -> Engine:
        return connections.engine(self._url, isolation_level="AUTOCOMMIT", pool_reset_on_return=None, max_overflow=5)

    def count(self, statement: Statement, parameters: dict[str, object]) -> int | None:
        """How many rows it changed. None after any error, which the caller's slower path will meet and explain."""
        try:
            pooled = self._take()
        except Exception:
            return None
        driver: Any = pooled.dbapi_connection
        changed: int | None = None
        try:
            self._queue(driver, statement, parameters)
            changed = driver.exchange().command_tuples
        except driver.Error:
            pass
        finally:
            self._give_back(pooled, is_sound=changed is not None)
        return changed

    async def acount(self, statement: Statement, parameters: dict[str, object]) -> int | None:
        """Also None if no connection is at hand, since making one would block the event loop."""
        try:
            pooled = self._at_hand.pop()
        except IndexError:
            return None
        driver: Any = pooled.dbapi_connection
        changed: int | None = None
        try:
            self._queue(driver, statement, parameters)
            changed = (await driver.aexchange()).command_tuples
        except driver.Error:
            pass
        finally:
            self._give_back(pooled, is_sound=changed is not None)
        return changed

    def _queue(self, driver: Any, statement: Statement, parameters: dict[str, object]) -> None:
        driver.patience = PATIENCE
        for sql in self._opening:
            driver.queue(sql)
        statement.queue_on(driver, parameters)

    def _give_back(self, pooled: PoolProxiedConnection, *, is_sound: bool) -> None:
        if not is_sound:
            pooled.invalidate()
        elif self._at_hand:
            pooled.close()
        else:
            self._at_hand.append(pooled)

    def _take(self) -> PoolProxiedConnection:
        try:
            return self._at_hand.pop()
        except IndexError:
            return self._engine.raw_connection()

    def _start_afresh(self) -> None:
        forks.leave_to_parent(self._at_hand)
        self._at_hand = []

    def close(self) -> None:
        kept, self._at_hand = self._at_hand, []
        for pooled in kept:
            pooled.close()
        if "_engine" in vars(self):
            self._engine.dispose()
