"""Makes one handler's slices in one process, each as large as recent run times allow."""

import time
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from celerybus.engine import troubles
from celerybus.engine.executor.slice import Slice
from celerybus.engine.executor.splitting import Search
from celerybus.engine.handler import Handler
from celerybus.store import claims, deliveries, fan_out, keys, limits, loading, locks, settling, wake_ups
from celerybus.store.crashes import SUSPECT
from celerybus.store.cursors import ScanCursor
from celerybus.store.wake_ups import Lane, WakeUp

if TYPE_CHECKING:
    from celerybus.engine.executor.executor import Executor

SLICE_SECONDS = 0.04
LARGEST_SLICE = 2000

_STRIKES = attrgetter("strikes")
_FASTEST_GROWTH = 100
_ANY_NUMBER = 2**20
_CLAIMING_EACH = 4e-6  # seconds
_LATE_COMMIT = 0.25  # seconds from a delivery's due time until it is visible
_SUSPECT_PATIENCE = 0.25
_TROUBLE_LASTS = 30.0


class Claimer:
    def __init__(self, executor: "Executor", handler: Handler) -> None:
        self._executor, self._handler = executor, handler
        self._bookmarks: defaultdict[int, ScanCursor] = defaultdict(lambda: ScanCursor(margin=_LATE_COMMIT))
        self._size = 1
        self._among_suspects = False
        self._batch_size = handler.flow.batch_size or 0
        self.seconds_each: float | None = None
        self.search = Search()
        self.freed_keys: list[str] = []  # by handlers' own transactions, which may have missed the next in line
        self._fits = _ANY_NUMBER  # about how many of the latest payloads one claim may hold

    def resize_batches(self, to: int | None) -> None:
        """None restores the full size."""
        self._batch_size = to or self._handler.flow.batch_size or 0

    def learn(self, of: Slice) -> None:
        """Quick to shrink, and slower to grow."""
        if self._batch_size >= of.size > 0 and (full := self._handler.flow.batch_size):
            self._batch_size = min(full, self._batch_size + self._batch_size // 4 + 1)
        if of.calls:
            latest = of.busy / of.calls
            self.seconds_each = max(latest, ((self.seconds_each or latest) + latest) / 2, 1e-6)
            fitting = int(SLICE_SECONDS / self.seconds_each)
            self._size = max(1, min(fitting, max(self._size, of.calls * _FASTEST_GROWTH), LARGEST_SLICE))

    def claim(
        self, level: int, turn_began: float, *, answering: WakeUp | None = None, size: int | None = None
    ) -> Slice:
        """The slice may be empty. When answering a wake-up, this publishes a successor if work is left."""
        with troubles.watching(f"claims of {self._handler}", lasts=_TROUBLE_LASTS):
            return self._make_slice(level, turn_began, answering, size)

    def _make_slice(self, level: int, turn_began: float, answering: WakeUp | None, size: int | None) -> Slice:
        executor, handler = self._executor, self._handler
        made = Slice(executor, handler, Lane(handler.id, level), wake_ups.new_token(), turn_began)
        executor.heartbeat.require_fresh()
        executor.watchdog.watch(made)
        try:
            with executor.database.transaction() as connection:
                if handler.flow.exclusive:  # before the wake-up's row, which is the order of those who add work
                    locks.lock(connection, handler.id)
                freed, self.freed_keys = self.freed_keys, []
                keys.unblock(connection, handler.id, freed)
                if answering:
                    wake_ups.answer(connection, answering)
                found = self._claim(connection, made, size, woken=answering is not None)
                # An async suspect is taken only with a wake-up, whose task keeps other work out of the process.
                rows = self._apart_from_suspects(made, found, may_take=not handler.is_async or answering is not None)
                rows = self._within_bytes(connection, made, rows)
                if left := found.rows[len(rows) :]:
                    self._bookmarks.clear()
                    found.more |= bool(rows)
                    settling.give_back(connection, made.held, {row.subject: row.key for row in left})
                if rows and made.takes_a_place:  # until the last is over
                    limits.hold_place(connection, handler.id, made.held.token, [rows[-1].subject])
                loaded = handler.load(connection, [row.subject for row in rows]) if rows else ()
                lanes = {made.lane} if answering and found.more and rows else set()
                if handler.flow.keyed and not rows:  # the next in line may be at a less urgent level
                    lanes = {lane for lane in deliveries.due_lanes(connection, [handler.id]) if lane.level > level}
                successors = wake_ups.reserve(connection, lanes)
            executor.wake_up_sender.publish(successors)
            if found.overtaken:
                with executor.database.transaction() as connection:
                    woken = wake_ups.reserve(connection, fan_out.these(connection, found.overtaken))
                executor.wake_up_sender.publish(woken)
            if found.retry_in is not None:
                executor.wake_up_sender.later(made.lane, found.retry_in)
            if made.holds_suspect:
                executor.await_others()
            made.more, made.claimed_at = found.more, time.monotonic()
            made.fill(rows, {work[0]: work for work in loaded})
        except BaseException:
            executor.abandon(made)  # the commit may have gone through
            raise
        return made

    def _claim(self, connection: Connection, made: Slice, size: int | None, *, woken: bool) -> claims.Claimed:
        handler, flow = self._handler, self._handler.flow
        if self._executor.quarantine.holds_others_off:
            return claims.Claimed(retry_in=_SUSPECT_PATIENCE)
        size = min(self._batch_size or size or (1 if self._among_suspects else self._size), 2 * self._fits)
        if flow.rate and not flow.batch_size:  # what is given back has spent its share of the rate
            size = min(size, max(1, int(flow.rate.calls / flow.rate.period / 10)))
        bookmark = self._bookmarks[made.lane.level]
        request = claims.Request(
            made.lane, made.held.token, self._executor.process.id, size, flow, handler.patterns, handler.runs_one_by_one
        )
        if flow.keyed:  # a key that is unblocked comes back behind any bookmark, and must not wait
            return claims.claim(connection, request)
        request.after = bookmark.begin()
        found = claims.claim(connection, request)
        last = claims.position_of(found.rows[-1]) if found.rows else None
        found.more = bookmark.end(last, full=found.more, expected=woken, useful=len(found.rows) * _CLAIMING_EACH)
        return found

    def _apart_from_suspects(self, made: Slice, found: claims.Claimed, *, may_take: bool) -> Sequence[Any]:
        """After a crash its deliveries run singly, so that only the one that kills its process is charged."""
        rows = found.rows
        least = SUSPECT if self._handler.is_async else 1  # running async ones singly is slow, so they wait
        self._among_suspects = max(map(_STRIKES, rows), default=0) >= least
        if not self._among_suspects:
            return rows
        first = next(place for place, row in enumerate(rows) if row.strikes >= least)
        kept = rows[: first or 1]
        if kept[0].strikes >= SUSPECT:
            made.holds_suspect = may_take and self._executor.quarantine.enter()
            if not made.holds_suspect:
                kept, found.more, found.retry_in = [], False, _SUSPECT_PATIENCE if may_take else 0.0
        return kept

    def _within_bytes(self, connection: Connection, made: Slice, rows: Sequence[Any]) -> Sequence[Any]:
        if not rows:
            return rows
        fitting, made.bytes = next(loading.portions(connection, self._handler.kind, [row.subject for row in rows]))
        self._fits = len(fitting) if len(fitting) < len(rows) else min(2 * self._fits, _ANY_NUMBER)
        return rows[: len(fitting)]
