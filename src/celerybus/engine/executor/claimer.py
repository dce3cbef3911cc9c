"""Makes one handler's slices in one process."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection

from celerybus.engine import troubles
from celerybus.engine.attempt import Host
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.partition_searches import PartitionSearches
from celerybus.engine.executor.quarantine import LARGEST_GROUP, first_group, group_size, is_suspect
from celerybus.engine.executor.sizing import ClaimSizer
from celerybus.engine.executor.slice import HandlerState, Slice
from celerybus.engine.handler import Handler
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.store import batch_parts, claims, deliveries, fan_out, keys, limits, loading, settling, wake_ups
from celerybus.store.cursors import ScanCursor
from celerybus.store.database import Database
from celerybus.store.tables import Kind
from celerybus.store.wake_ups import Lane, WakeUp

_STRIKES = attrgetter("strikes")
_CLAIMING_EACH = 4e-6  # seconds
_LATE_COMMIT = 0.25  # seconds from a delivery's due time until it is visible
_WHILE_QUARANTINED = 0.25  # seconds until the next try
_TROUBLE_LASTS = 30.0


class Claimer:
    def __init__(
        self,
        handler: Handler,
        host: Host,
        database: Database,
        slices: OpenSlices,
        sender: WakeUpSender,
        preemption: PreemptionFlags,
        owner: Callable[[], int],
        handler_state: HandlerState | None = None,
    ) -> None:
        """`owner` returns the id of this process, once the others are sure to know that it is alive."""
        self.handler, self._host, self._database, self._slices = handler, host, database, slices
        self._sender, self._preemption, self._owner = sender, preemption, owner
        self._handler_state = handler_state or HandlerState(ClaimSizer(handler.flow), handler.is_async)
        self.sizer = self._handler_state.sizer
        self._searches = PartitionSearches.if_needed(handler.flow, self._handler_state)
        self._cursors: defaultdict[int, ScanCursor] = defaultdict(lambda: ScanCursor(margin=_LATE_COMMIT))

    def claim(self, level: int, since: float, *, answering: WakeUp | None = None, size: int | None = None) -> Slice:
        """The slice may be empty. When answering a wake-up, this wakes other processes if more is due."""
        made = Slice(self._host, self.handler, level, self._handler_state, self._preemption, since)
        with troubles.watching(f"claims of {self.handler}", lasts=_TROUBLE_LASTS):
            owner = self._owner()
            self._slices.add(made)
            try:
                self._fill(made, owner, answering, size)
            except BaseException:
                self._slices.remove(made, abandoned=True)  # the commit may have gone through
                raise
        return made

    def look_from_the_start(self) -> None:
        """More urgent work lies behind any cursor."""
        for cursor in self._cursors.values():
            cursor.rewind()

    def decline(self, wake_up: WakeUp) -> None:
        """Answer a wake-up without claiming, so that another can be sent."""
        with self._slices.connection_permits, self._database.contended(durable=False) as connection:
            wake_ups.answer(connection, wake_up)

    def _fill(self, made: Slice, owner: int, answering: WakeUp | None, size: int | None) -> None:
        handler = self.handler
        # Only a key, a limit or a job's one run relies on the claim, so other claims need not wait for the disk.
        durable = handler.flow.exclusive or handler.kind is Kind.JOB
        with self._slices.connection_permits, self._database.contended(durable=durable) as connection:
            # Locked before the wake-up's row, as by those who add work, or the two could deadlock.
            claims.lock(connection, handler.id, handler.flow)
            if freed := self._handler_state.freed_keys:
                keys.unblock(connection, handler.id, [freed.popleft() for _ in range(len(freed))])
            if answering:
                wake_ups.answer(connection, answering)
            found = self._take(connection, made, owner, size, woken=answering is not None)
            # A suspect is taken only inside a Celery task, which keeps other work out of the process.
            in_a_task = answering is not None or not self._handler_state.side_by_side
            rows = self._keep(connection, made, found, may_quarantine=in_a_task)
            if rows and made.takes_one_slot:  # it has the slot until its last delivery is over
                limits.take_slot(connection, handler.id, made.claim.token, made.subjects[-1:])
            loaded = handler.load(connection, made.subjects) if rows else ()
            successors = wake_ups.reserve(
                connection, self._to_wake(connection, made, others_can_help=bool(answering and found.more))
            )
        self._sender.publish([*successors] * max(found.more, 1))  # a copy for each idle process that would find work
        if found.earlier_events:
            with self._slices.connection_permits, self._database.contended() as connection:
                woken = wake_ups.reserve(connection, fan_out.these(connection, found.earlier_events))
            self._sender.publish(woken)
        if found.retry_in is not None:
            self._sender.later(made.lane, found.retry_in)
        for lane in found.to_wake:
            self._sender.later(lane)
        if made.is_quarantined:
            self._slices.await_calls()
        made.more, made.spent_at, made.claimed_at = bool(found.more), found.spent_at, time.monotonic()
        made.fill(rows, {work[0]: work for work in loaded})

    def _to_wake(self, connection: Connection, made: Slice, *, others_can_help: bool) -> set[Lane]:
        if made.subjects:
            return {made.lane} if others_can_help else set()
        flow = self.handler.flow
        if not flow.keyed and not (flow.partitioning and flow.partitioning.concurrency):
            return set()
        due = deliveries.due_lanes(connection, [self.handler.id])  # what was held up may be less urgent
        return {lane for lane in due if lane.level > made.lane.level}

    def _take(
        self, connection: Connection, made: Slice, owner: int, size: int | None, *, woken: bool
    ) -> claims.Claimed:
        handler = self.handler
        if self._slices.quarantine.holds_others_off:
            return claims.Claimed(retry_in=_WHILE_QUARANTINED)
        how = self.sizer.size(size), handler.flow, handler.patterns
        request = claims.Request(made.lane, made.claim.token, owner, *how, made.makes_one_call_at_a_time)
        if woken and not handler.flow.exclusive:
            request.helpers = max(self._preemption.idle_processes, 1)
        if handler.flow.partitioning:
            found = claims.claim(connection, request)
            self.sizer.has_backlog = found.more > 0
            return found
        # A key that is unblocked, or a part of a batch that is given back, lies behind any cursor and must not wait.
        if handler.flow.keyed or (handler.flow.rate and handler.flow.batch_size):
            return claims.claim(connection, request)
        cursor = self._cursors[made.lane.level]
        request.after = cursor.begin()
        found = claims.claim(connection, request)
        self.sizer.has_backlog = found.more >= request.helpers
        last = claims.position_of(found.rows[-1]) if found.rows else None
        again = cursor.end(last, full=found.more > 0, expected=woken, useful=len(found.rows) * _CLAIMING_EACH)
        found.more = max(found.more, again)
        return found

    def _keep(
        self, connection: Connection, made: Slice, found: claims.Claimed, *, may_quarantine: bool
    ) -> Sequence[Any]:
        """Those of the claimed rows that may run together. The rest are given back."""
        rows = self._apart_from_suspects(made, found, may_quarantine=may_quarantine)
        if rows and self._searches:
            made.handler_state = self._searches.of(rows[0].partition_id)
        if rows and self.handler.flow.batch_size and self.handler.flow.has_rate:
            claimed, is_whole = [row.subject for row in rows], made.handler_state.search.blames_all
            rows = rows[: batch_parts.take(connection, made.claim, claimed, whole=is_whole)]
        if rows:
            subjects = [row.subject for row in rows]
            made.subjects, made.bytes = next(loading.portions(connection, self.handler.kind, subjects))
            self.sizer.note_bytes(len(rows), len(made.subjects))
        if len(made.subjects) < len(found.rows):
            kept = set(made.subjects)
            surplus = {row.subject: row.key for row in found.rows if row.subject not in kept}
            self._cursors.clear()
            found.more = max(found.more, bool(rows))
            settling.give_back(connection, made.claim, surplus, list(surplus), found.spent_at)
        return rows[: len(made.subjects)]

    def _apart_from_suspects(self, made: Slice, found: claims.Claimed, *, may_quarantine: bool) -> Sequence[Any]:
        """After a crash its deliveries run in ever smaller groups, until the one that kills its process is alone."""
        rows, side_by_side = found.rows, self._handler_state.side_by_side
        if not any(map(_STRIKES, rows)):
            self.sizer.at_most = None
            return rows
        size = group_size(rows[0], side_by_side=side_by_side)
        # A group is picked from a larger claim, unless what is given back would have spent a rate.
        self.sizer.at_most = size if size is None or self.handler.flow.has_rate else LARGEST_GROUP
        group = first_group(rows, side_by_side=side_by_side)
        if not is_suspect(rows[0], side_by_side=side_by_side):
            return group
        made.is_quarantined = may_quarantine and self._slices.quarantine.enter()
        if made.is_quarantined:
            return group
        found.more, found.retry_in = 0, _WHILE_QUARANTINED if may_quarantine else 0.0
        return []
