"""In a worker's main process: frees the claims of processes that are dead."""

import time
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

from sqlalchemy import exc

from celerybus.engine.activity import Activity
from celerybus.engine.background import BackgroundLoop, ScanPace, log
from celerybus.engine.coordinator.supervisor import is_gone, is_working
from celerybus.engine.handler import Registry
from celerybus.engine.heartbeat import Heartbeat
from celerybus.engine.reporting import Reporter
from celerybus.engine.shared_memory import SharedMemory
from celerybus.store import crashes, keys, locks, processes
from celerybus.store.backends.registry import backend_of
from celerybus.store.crashes import LastActivity, Witnessed
from celerybus.store.database import Database
from celerybus.store.processes import HEARTBEAT, LEASE
from celerybus.store.tables import Kind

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
        self._scan_due, self._scan_pace = 0.0, ScanPace()
        self._worked_at: dict[int, float] = {}  # when each silent child was last seen in a call
        self._orphaned_since: dict[int, float] = {}
        self.background = BackgroundLoop("rescue", self._step)

    def _step(self) -> float:
        self.rescue_dead()
        if not self._heartbeat.may_judge_others:  # the database may come back as it was at an earlier time
            self._scan_due, self._orphaned_since = 0.0, {}
            return _RESCUE_PERIOD
        if (began := time.monotonic()) >= self._scan_due:
            self.find_orphans()
            self.unblock_stranded()
            self._scan_due = time.monotonic() + self._scan_pace.pause_after(time.monotonic() - began)
        self.rescue_orphans()
        return _RESCUE_PERIOD

    def rescue_dead(self) -> None:
        could_judge = self._heartbeat.may_judge_others
        with self._database.transaction(writes=False) as connection:
            candidates = processes.silent_or_own(connection, self._heartbeat.process.id)
        self._worked_at = {each.id: self._worked_at[each.id] for each in candidates if each.id in self._worked_at}
        for other in candidates:
            may_judge = could_judge and self._heartbeat.may_judge_others
            if other.last_seen_doing is not None:
                self._rescue(other.id, LastActivity.load(other.last_seen_doing))
            elif other.parent_id == self._heartbeat.process.id:
                self._judge_own(other, may_judge=may_judge)
            # A live parent can see whether its child is dead or merely busy, so that judgement is left to it.
            elif not other.has_live_parent and (may_judge or self._is_seen_to_be_gone(other)):
                self._rescue_if_still_silent(other.id)

    def _judge_own(self, child: Any, *, may_judge: bool) -> None:
        activity = self._memory.activity_of(child.id) if self._memory else None
        if is_gone(child.pid):
            if activity:
                self._record_successes(child.id, activity)
            self._rescue(child.id, activity.last() if activity else None)
        elif child.silent_for < HEARTBEAT * 2 or child.pid == self._heartbeat.process.pid:
            return
        elif activity and is_working(activity):
            self._worked_at[child.id] = time.monotonic()
        # A call that kept the GIL has only just let its heartbeat run again.
        elif may_judge and time.monotonic() - self._worked_at.get(child.id, -LEASE) > LEASE:
            self._rescue_if_still_silent(child.id)

    def _is_seen_to_be_gone(self, other: Any) -> bool:
        """With one writer, any long write looks like an outage, which could put the judgement off for ever."""
        return self._database.has_one_writer and other.host == self._heartbeat.process.host and is_gone(other.pid)

    def find_orphans(self) -> None:
        """Claims of processes that have no row. A live one that was taken for dead makes its row again."""
        with self._database.transaction(writes=False) as connection:
            for process_id in processes.unknown_holders(connection):
                self._orphaned_since.setdefault(process_id, time.monotonic())

    def rescue_orphans(self, *, after: float = 1.5 * HEARTBEAT) -> None:
        for process_id, since in list(self._orphaned_since.items()):
            if time.monotonic() - since >= after:
                self._rescue_if_still_silent(process_id)
                del self._orphaned_since[process_id]

    def unblock_stranded(self) -> None:
        with self._database.transaction(writes=False) as connection:
            stranded = keys.stranded(connection)
        for handler_id, lines in stranded.items():
            with self._database.contended() as connection:
                locks.lock(connection, handler_id)
                keys.unblock(connection, handler_id, lines)

    def _rescue_if_still_silent(self, process_id: int) -> None:
        with self._database.transaction(writes=False) as connection:
            is_alive = processes.is_alive(connection, process_id)
        if not is_alive:
            self._rescue(process_id)

    def _record_successes(self, process_id: int, activity: Activity) -> None:
        with self._database.contended() as connection:
            backend_of(connection).end_transactions(connection, process_id)
            done = crashes.record_successes(connection, process_id, activity.successes.read())
        self._report(done)

    def _rescue(self, process_id: int, last: LastActivity | None = None) -> None:
        with self._database.transaction(writes=False) as connection:
            backend_of(connection).end_transactions(connection, process_id)
        with self._database.contended() as connection:
            freed, crash = crashes.rescue(connection, process_id, last)
        if freed:
            log.warning("Freed %d deliveries of a process that died or froze.", freed)
        self._report([crash] if crash else [])

    def _report(self, endings: list[Witnessed]) -> None:
        for (kind, name, handler_id), group in groupby(endings, attrgetter("kind", "name", "handler_id")):
            alike = list(group)
            ids = self._identify(kind, name, [each.subject for each in alike])
            for ending in alike:
                self._reporter.tell(kind, name, ids.get(ending.subject, {}), ending)
            self._reporter.count(handler_id, alike)
        if endings:
            self._reporter.store_sums()

    def _identify(self, kind: Kind, name: str, subjects: list[int]) -> dict[int, dict[str, str | None]]:
        """The ids for each subject's log line, as far as they can be had."""
        if handler := self._handlers.get(kind, name):
            with suppress(exc.SQLAlchemyError), self._database.transaction(writes=False) as connection:
                return {work[0]: handler.identify(work) for work in handler.load(connection, subjects)}
        return {}
