"""Runs chosen deliveries in an application's own process, with a pool process's heartbeat, time limits and records."""

import time
from collections.abc import Callable

from sqlalchemy import Connection

from celerybus.engine.executor.claimer import Claimer
from celerybus.engine.executor.executor import Executor
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.sync_runner import run_one_by_one
from celerybus.engine.handler import Handler
from celerybus.engine.preemption import PreemptionFlags
from celerybus.store import claims, limits
from celerybus.store.wake_ups import WakeUp

# Names the subject to claim, if any. What it writes commits with the claim.
Choose = Callable[[Connection], int | None]


class ClaimerOfOne(Claimer):
    """For a single claim, within the handler's limits."""

    def claim_chosen(self, level: int, choose: Choose) -> Slice:
        self._choose = choose
        return self.claim(level, 0.0)

    def _fill(self, made: Slice, owner: int, answering: WakeUp | None, size: int | None) -> None:
        handler, token = self.handler, made.claim.token
        with self._database.transaction() as connection:
            if (subject := self._choose(connection)) is None:
                return
            # Only now, since choosing may wait for a transaction of the application's.
            claims.lock(connection, handler.id, handler.flow)
            rows = claims.claim(
                connection, claims.Request(made.lane, token, owner, 1, handler.flow, subject=subject)
            ).rows
            if made.takes_one_slot and rows:
                limits.take_slot(connection, handler.id, token, [subject])
            loaded = handler.load(connection, [subject])
        made.subjects, made.claimed_at = [row.subject for row in rows], time.monotonic()
        made.fill(rows, {work[0]: work for work in loaded})


class CallersExecutor(Executor):
    def claimer(self, handler: Handler, preemption: PreemptionFlags) -> ClaimerOfOne:
        """Its slice gives way when `preemption` is stopped."""
        parts = self.host, self._database, self._slices, self._sender, preemption
        return ClaimerOfOne(handler, *parts, owner=self._heartbeat.fresh_id)

    def perform(self, claimed: Slice, around: Callable[[Callable[[], None]], None]) -> None:
        """`around` is given the call to make."""
        try:
            around(lambda: run_one_by_one(claimed, self.recorder))
        finally:
            self.recorder.close(claimed)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def _keep_up(self) -> float:
        self._strays.free_if_due()
        return super()._keep_up()
