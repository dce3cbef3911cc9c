"""Stores how slices' attempts ended, and gives back the deliveries that they will not run."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection, exc

from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.slice import Slice, drain
from celerybus.engine.executor.slice_record import SliceRecord
from celerybus.engine.reporting import Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.store import settling, wake_ups
from celerybus.store.database import Database
from celerybus.store.outages import is_outage
from celerybus.store.wake_ups import WakeUp

T = TypeVar("T")

GATHER_ENDINGS = 0.005  # seconds that an ending waits for others, to share a commit with them

_PATIENCE_WHILE_STOPPING = 10.0


class Recorder:
    rides_out_outages = True  # so that work which is done is not done again

    def __init__(
        self, database: Database, process_id: int, slices: OpenSlices, sender: WakeUpSender, reporter: Reporter
    ) -> None:
        self._database, self._process_id, self._slices, self._sender = database, process_id, slices, sender
        self.reporter = reporter

    def close(self, done: Slice) -> None:
        done.note_pace()
        try:
            self.record(done, giving_back=True)
        finally:
            self.forget(done)

    def record_soon(self, duration: float) -> None:
        """A call of this length has ended. This recorder leaves that until its slice is closed."""

    def forget(self, done: Slice) -> None:
        """A slice whose last record has been tried."""
        self._slices.remove(done, abandoned=done.unaccounted > 0)

    def record(self, *slices: Slice, giving_back: bool = False) -> None:
        """In one transaction, record what has ended, and if asked release what has not started. From any thread."""
        with ExitStack() as locks:
            records = []
            for each in sorted(slices, key=lambda each: each.claim[1:]):  # one order for all locks
                locks.enter_context(each.recording)
                records.append(SliceRecord(each, giving_back=giving_back))
            if to_store := [record for record in records if record.needs_storing]:
                self._sender.publish(self._store_what_is_ours(to_store))
            for record in records:
                record.account()
        for record in records:
            self.reporter.lost(record.of.handler, list(drain(record.of.superseded)))
            self.reporter.ended(record.of.handler, record.ended)

    def _store_what_is_ours(self, records: list[SliceRecord]) -> Sequence[WakeUp]:
        while True:
            # Giving back need not wait for the disk: if a crash undoes it, the process's upkeep frees the claim.
            durable = any(record.unrecorded for record in records)
            try:
                return self._persistently(records[0].of, partial(self._store, records), durable=durable)
            except Exception as error:
                if not settling.is_lost_claim(error):
                    raise
            for record in records:
                self._persistently(record.of, record.drop_superseded)

    def _store(self, records: list[SliceRecord], connection: Connection) -> Sequence[WakeUp]:
        for record in records:
            record.store(connection, self._process_id)
        return wake_ups.reserve(connection, {lane for record in records for lane in record.lanes})

    def _persistently(self, of: Slice, work: Callable[[Connection], T], *, durable: bool = True) -> T:
        began = time.monotonic()
        while True:
            try:
                with self._slices.connection_permits, self._database.contended(durable=durable) as connection:
                    return work(connection)
            except exc.SQLAlchemyError as error:
                waited = time.monotonic() - began
                gives_up = not self.rides_out_outages or (of.host.stopping and waited > _PATIENCE_WHILE_STOPPING)
                if gives_up or not is_outage(error):
                    raise
                time.sleep(min(0.05 + waited / 4, 0.5))
