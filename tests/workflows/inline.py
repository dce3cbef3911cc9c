"""Runs a pool process's real executor, threads and all, in the test's own process, and jumps over waits."""

import time

import pytest
from sqlalchemy import select

from celerybus.engine.attempt import ClaimLost
from celerybus.model.durations import LONGEST
from celerybus.operations import Operations, Replay, Selection
from celerybus.store import deliveries, pruning, tables
from celerybus.store.sql import clock
from celerybus.store.wake_ups import WakeUp
from celerybus.testing.worker import run_all_due, skip_ahead
from tests.support.scenario import write


def crash():
    """Ends the attempt as a kill does: nothing more is committed, and no failure is recorded."""
    raise ClaimLost


def record(ctx, what):
    """A step that leaves an effect."""
    write(ctx, what)


class Inline:
    def __init__(self, site):
        self.site = site
        self.bus = site.deploy(lambda bus: None)
        self.operations = Operations(self.bus)
        self._executor = None

    def transaction(self):
        return self.bus.runtime.database.transaction()

    def deploy(self):
        if any(not handler.id for handler in self.bus.runtime.handlers):
            self.bus.migrate()
        self._executor = self._executor or self.bus.runtime.executor().start()

    def redeploy(self):
        """Put a bus with no handlers in this one's place, as the next release of the application."""
        if self._executor:
            self._executor.stop()
        self.bus.runtime.close()
        self.__init__(self.site)
        return self.bus

    def replay(self, subscriber, *event_ids):
        self.deploy()
        assert self.operations.replay(Replay(subscriber=subscriber, ids=event_ids))
        self.drain()

    def prune(self):
        """As if the retention period had passed for all that there is."""
        clock.offset += 100
        list(pruning.prune(self.bus.runtime.database, 1))

    def drain(self, *, waiting=True):
        """Run until nothing is left or, without `waiting`, until nothing is due."""
        self.deploy()
        database, turns = self.bus.runtime.database, iter(range(20_000))

        def run(handler, lane):
            assert next(turns, None) is not None, "The work never ends."
            self._run(handler, lane)
            return True

        while True:
            run_all_due(database, self.bus.runtime.handlers, run)
            with self.transaction() as connection:
                due_in = deliveries.survey(connection).next_due_in
            if due_in is None or due_in > (LONGEST / 2 if waiting else 0):  # a wait with no timeout never ends
                return
            skip_ahead(database, due_in)

    def advance(self, seconds):
        """Run what is due, jump, and run what is due then."""
        self.drain(waiting=False)
        skip_ahead(self.bus.runtime.database, seconds)
        self.drain(waiting=False)

    def _run(self, handler, lane):
        self._executor.run(handler, WakeUp(lane, 0))
        if handler.is_async:
            assert self._executor.runner(handler).idle.wait(60)
        while self._executor._slices:  # async steps, and the recording of ends, go on in the background
            time.sleep(0.001)

    def cancel(self, run_id):
        self.operations.cancel(run_id)

    def retry_failed(self):
        if failed := [each.id for each in self.operations.deliveries(state="failed", limit=1000).items]:
            self.operations.retry(Selection(ids=failed))

    def run(self, run_id):
        return self.site.rows(select(tables.runs).where(tables.runs.c.id == run_id))[0]

    def steps(self, run_id):
        steps = tables.steps.c
        query = select(steps.name, steps.status).where(steps.run_seq == self.run(run_id).seq)
        return [tuple(row) for row in self.site.rows(query.order_by(steps.position))]

    def emitted(self):
        return [row.name for row in self.site.rows(select(tables.events).order_by(tables.events.c.seq))]

    def run_job(self, name):
        self.deploy()
        self.operations.trigger(name)
        self.drain()
        return self.ticks()[-1]

    def ticks(self):
        return self.site.rows(select(tables.ticks).order_by(tables.ticks.c.seq))


@pytest.fixture
def inline(site):
    made = Inline(site)
    try:
        yield made
    finally:
        if made._executor:
            made._executor.stop()
        clock.offset = 0.0
