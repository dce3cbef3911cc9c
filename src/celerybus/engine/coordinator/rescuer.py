"""In a worker's main process: frees the claims of processes that are dead."""

import time
from typing import Any

from sqlalchemy import Connection

from celerybus.engine.background import BackgroundLoop, log, pause_after_scan
from celerybus.engine.coordinator.supervisor import is_gone, is_working
from celerybus.engine.handler import Registry
from celerybus.engine.heartbeat import Heartbeat
from celerybus.engine.reporting import Reporter
from celerybus.engine.shared_memory import SharedMemory
from celerybus.store import crashes, keys, locks, processes
from celerybus.store.backends.postgresql import terminating
from celerybus.store.crashes import Crash, LastActivity
from celerybus.store.database import Database
from celerybus.store.processes import LEASE

_RESCUE_PERIOD = 0.5


class Rescuer:
    def __init__(
        self,
        database: Database,
        handlers: Registry,
        reporter: Reporter,
        heartbeat: Heartbeat,
        memory: SharedMemory | None = None,
    ) -> None:
        self._database, self._handlers, self._reporter = database, handlers, reporter
        self._heartbeat, self._memory = heartbeat, memory
        self._orphans_due = 0.0
        self.background = BackgroundLoop("rescue", self._step)

    def _step(self) -> float:
        self.rescue_dead()
        if not self._heartbeat.may_judge_others:  # the database may come back as it was at an earlier time
            self._orphans_due = 0.0
        elif (began := time.monotonic()) >= self._orphans_due:
            self.rescue_orphans()
            self.unblock_stranded()
            self._orphans_due = time.monotonic() + pause_after_scan(began)
        return _RESCUE_PERIOD

    def rescue_dead(self) -> None:
        could_judge = self._heartbeat.may_judge_others
        with self._database.transaction(writes=False) as connection:
            candidates = processes.silent_or_own(connection, self._heartbeat.process.id)
        for other in candidates:
            self._judge(other, may_judge=could_judge and self._heartbeat.may_judge_others)

    def _judge(self, other: Any, *, may_judge: bool) -> None:
        me, silent = self._heartbeat.process, other.silent_for > LEASE
        if other.last_seen_doing is not None:
            self._rescue(other.id, LastActivity.load(other.last_seen_doing))
        elif other.parent_id == me.id:
            activity = self._memory.activity_of(other.id) if self._memory else None
            if is_gone(other.pid):
                self._rescue(other.id, activity.last() if activity else None)
            elif silent and may_judge and other.pid != me.pid and not (activity and is_working(activity)):
                self._rescue(other.id)
        # A live parent can see whether its child is dead or merely busy, so that judgement is left to it.
        elif silent and not other.has_live_parent and (may_judge or self._is_seen_to_be_gone(other)):
            self._rescue(other.id)

    def _is_seen_to_be_gone(self, other: Any) -> bool:
        """On SQLite any long write looks like an outage, which could put the judgement off for ever."""
        return self._database.is_sqlite and other.host == self._heartbeat.process.host and is_gone(other.pid)

    def rescue_orphans(self) -> None:
        with self._database.transaction(writes=False) as connection:
            holders = processes.unknown_holders(connection)
        for process_id in holders:
            self._rescue(process_id)

    def unblock_stranded(self) -> None:
        with self._database.transaction(writes=False) as connection:
            stranded = keys.stranded(connection)
        for handler_id, lines in stranded.items():
            with self._database.transaction() as connection:
                locks.lock(connection, handler_id)
                keys.unblock(connection, handler_id, lines)

    def _rescue(self, process_id: int, last: LastActivity | None = None) -> None:
        with self._database.transaction(writes=False) as connection:
            terminating.end_transactions(connection, process_id)
        with self._database.transaction() as connection:
            freed, crash = crashes.rescue(connection, process_id, last)
            ids = self._identify(connection, crash) if crash else {}
        if freed:
            log.warning("Freed %d deliveries of a process that died or froze.", freed)
        if crash:
            self._reporter.tell(crash.kind, crash.name, ids, crash)
            self._reporter.count(crash.handler_id, [crash])
            self._reporter.store_sums()

    def _identify(self, connection: Connection, crash: Crash) -> dict[str, str | None]:
        handler = self._handlers.get(crash.kind, crash.name)
        loaded = handler.load(connection, [crash.subject]) if handler else ()
        return handler.identify(loaded[0]) if handler and loaded else {}
