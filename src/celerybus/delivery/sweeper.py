"""In a worker's main process: frees dead processes' claims, keeps subscriptions current, and prunes."""

import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from celerybus.delivery.presence import Presence
from celerybus.delivery.reporting import Reporter
from celerybus.delivery.routine import Routine, log
from celerybus.store import handlers, processes, pruning, terminating
from celerybus.store.processes import LEASE, Crash

if TYPE_CHECKING:
    from celerybus.delivery.runtime import Runtime

CONFIRM_PERIOD = 10.0

_RESCUE_PERIOD = 0.5
_ORPHAN_PERIOD = 60.0
_LONGEST_PRUNE_PERIOD = 300.0


class Sweeper:
    def __init__(self, runtime: "Runtime", presence: Presence) -> None:
        self._runtime, self._database, self._presence = runtime, runtime.database, presence
        self._reporter = Reporter(runtime.database, runtime.failure_hooks)
        self._pruning: Iterator[object] | None = None
        prune_period = min(max(runtime.settings.retention / 2, 1), _LONGEST_PRUNE_PERIOD)
        self._periods: dict[Callable[[], None], float] = {
            self._rescue_dead: _RESCUE_PERIOD,
            self._confirm_subscriptions: CONFIRM_PERIOD,
            self._rescue_orphans: _ORPHAN_PERIOD,
            self._begin_pruning: prune_period,
        }
        self._due = {chore: time.monotonic() + min(period, 60) for chore, period in self._periods.items()}
        self.routine = Routine("sweeper", self._step)

    def _step(self) -> float:
        for chore, period in self._periods.items():
            if time.monotonic() >= self._due[chore]:
                self._due[chore] = time.monotonic() + period
                chore()
        if self._pruning is None:
            return max(0.0, min(self._due.values()) - time.monotonic())
        began = time.monotonic()
        under_way, self._pruning = self._pruning, None
        if next(under_way, None) is not None:
            self._pruning = under_way
        return min((time.monotonic() - began) / 2, _RESCUE_PERIOD)  # leaves SQLite's lock to others in between

    def _begin_pruning(self) -> None:
        self._pruning = self._pruning or pruning.prune(self._database, self._runtime.settings.retention)

    def _rescue_dead(self) -> None:
        me = self._presence.process
        may_judge = self._presence.may_judge_others
        with self._database.transaction(writes=False) as connection:
            candidates = processes.silent_or_own(connection, me.id)
        for other in candidates:
            silent = other.silent_for > LEASE
            # On SQLite any long write looks like an outage, which could put the judgement off for ever.
            visible = other.parent_id == me.id or (silent and self._database.is_sqlite and other.host == me.host)
            if (silent and may_judge and self._presence.may_judge_others) or (visible and not _exists(other.pid)):
                self._rescue(other.id)

    def _rescue_orphans(self) -> None:
        if self._presence.may_judge_others:
            with self._database.transaction(writes=False) as connection:
                holders = processes.unknown_holders(connection)
            for process_id in holders:
                self._rescue(process_id)

    def _rescue(self, process_id: int) -> None:
        with self._database.transaction(writes=False) as connection:
            terminating.end_transactions(connection, process_id)
        with self._database.transaction() as connection:
            freed, crash = processes.rescue(connection, process_id)
            ids = self._identify(connection, crash) if crash else {}
        if freed:
            log.warning("Freed %d deliveries of a process that died or froze.", freed)
        if crash:
            self._reporter.tell(crash.kind, crash.name, ids, crash)
            self._reporter.count(crash.handler_id, [crash])
            self._reporter.store_sums()

    def _identify(self, connection: Connection, crash: Crash) -> dict[str, str | None]:
        handler = self._runtime.handlers.get(crash.kind, crash.name)
        loaded = handler.load(connection, [crash.subject]) if handler else ()
        return handler.identify(loaded[0]) if handler and loaded else {}

    def _confirm_subscriptions(self) -> None:
        live = {handler.id: handler.patterns for handler in self._runtime.handlers}
        with self._database.transaction() as connection:
            complete = handlers.confirm(connection, live)
            ended = handlers.retire_missing(
                connection, unseen_for=3 * CONFIRM_PERIOD, retention=self._runtime.settings.retention
            )
        if not complete:
            self._runtime.record()
        self._runtime.waker.forget_names()  # a deploy may have renamed some
        for name, pattern in ended:
            log.warning("The subscription of %s to %s has ended: no worker has it any more.", name, pattern)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):  # the second: its id went to another user's process
        return False
    return True
