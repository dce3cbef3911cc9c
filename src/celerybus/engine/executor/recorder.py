"""Stores how a slice's attempts ended, and gives back the deliveries that it will not run."""

import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection, exc

from celerybus.engine.attempt import Attempt
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.slice import Slice, drain
from celerybus.engine.reporting import Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.store import keys, limits, locks, settling, wake_ups
from celerybus.store.backends.registry import backend_of
from celerybus.store.database import Database
from celerybus.store.outages import is_outage
from celerybus.store.wake_ups import WakeUp

T = TypeVar("T")

_PATIENCE_WHILE_STOPPING = 10.0


class Recorder:
    rides_out_outages = True  # so that work which is done is not done again

    def __init__(
        self, database: Database, process_id: int, slices: OpenSlices, sender: WakeUpSender, reporter: Reporter
    ) -> None:
        self._database, self._process_id, self._slices, self._sender = database, process_id, slices, sender
        self.reporter = reporter

    def close(self, done: Slice) -> None:
        try:
            self.record(done, giving_back=True)
        finally:
            self._slices.remove(done, abandoned=done.unaccounted > 0)
        done.carried.sizer.note_batch(done.size)
        done.carried.sizer.note_times(done.calls, done.busy)

    def record(self, of: Slice, *, giving_back: bool = False) -> None:
        """Record what has ended, and if asked release what has not started. Any thread may call this."""
        with of.recording:
            none_under_way = not of.running and (giving_back or not of.waiting)
            ended, returned = list(drain(of.ended)), list(drain(of.returned))
            if giving_back:
                returned += [each for first in drain(of.waiting) for each in first.batch or [first]]
            of.more |= bool(returned) or of.is_due_again
            accounted = len(ended) + len(returned)
            unrecorded = [attempt for attempt in ended if not attempt.recorded]
            lanes = [of.lane] if of.wakes_the_rest and of.has_more else []
            freed = (
                [each.key for each in ended if each.recorded and each.key is not None] if of.handler.flow.keyed else []
            )
            whole_claim = none_under_way and accounted == of.unaccounted

            def store(connection: Connection) -> tuple[set[int], list[WakeUp]]:
                self._release(connection, of, unrecorded, returned, freed, whole_claim=whole_claim)
                settled = (
                    settling.settle(connection, of.claim, unrecorded, whole_claim=whole_claim) if unrecorded else set()
                )
                return settled, wake_ups.reserve(connection, lanes)

            if unrecorded or returned or lanes:
                settled, woken = self._persistently(of, store)
                self._sender.publish(woken)
                if len(settled) < len(unrecorded):
                    of.superseded += [attempt for attempt in unrecorded if attempt.subject not in settled]
                    ended = [attempt for attempt in ended if attempt.recorded or attempt.subject in settled]
            else:
                of.carried.freed_keys += freed  # the next claim unblocks them
            of.unaccounted -= accounted
            self.reporter.lost(of.handler, list(drain(of.superseded)))
            self.reporter.ended(of.handler, ended)

    def _release(
        self,
        connection: Connection,
        of: Slice,
        ended: list[Attempt],
        returned: list[Attempt],
        freed: list[str],
        *,
        whole_claim: bool,
    ) -> None:
        for attempt in ended:
            if attempt.lost_backend is not None:
                backend_of(connection).end_transactions(connection, self._process_id, attempt.lost_backend)
        if freed:
            locks.lock(connection, of.lane.handler_id, shared=True)
            keys.unblock(connection, of.lane.handler_id, freed)
        if returned:
            settling.give_back(connection, of.claim, {each.subject: each.key for each in returned})
            if of.takes_one_slot and not whole_claim:  # its slot was tied to its last delivery, now given back
                limits.take_slot(connection, of.lane.handler_id, of.claim.token, of.subjects)

    def _persistently(self, of: Slice, work: Callable[[Connection], T]) -> T:
        began = time.monotonic()
        while True:
            try:
                with self._database.transaction() as connection:
                    return work(connection)
            except exc.SQLAlchemyError as error:
                waited = time.monotonic() - began
                gives_up = not self.rides_out_outages or (of.host.stopping and waited > _PATIENCE_WHILE_STOPPING)
                if gives_up or not is_outage(error):
                    raise
                time.sleep(min(0.05 + waited / 4, 0.5))
