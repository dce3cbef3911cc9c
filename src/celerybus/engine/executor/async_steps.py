"""Resumes a run on the event loop when it comes to an async step, so that the step holds no process or thread."""

import math

from sqlalchemy import exc

from celerybus.engine.attempt import Attempt
from celerybus.engine.executor.background_recorder import BackgroundRecorder
from celerybus.engine.executor.calls import CALLS_AT_ONCE, start_on_loop
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.open_slices import OpenSlices
from celerybus.engine.executor.slice import Slice
from celerybus.store.database import Database


class StepsOnLoop:
    """One workflow's. A run stays there until it ends, or comes to a sync step and is given back."""

    def __init__(self, host: ProcessHost, database: Database, slices: OpenSlices, recorder: BackgroundRecorder) -> None:
        self._host, self._database, self._slices, self._recorder = host, database, slices, recorder
        self.running: set[Slice] = set()

    def make_room(self) -> bool:
        """Without any, a step is awaited where the run is, which also holds back further claims.

        It starts the loop, which may fail or be slow. Here that is an error of the attempt's, and has its retries.
        """
        return self._host.event_loop is not None and len(self.running) < CALLS_AT_ONCE

    def take_over(self, of: Slice, attempt: Attempt) -> bool:
        try:
            with self._database.transaction(writes=False) as connection:
                loaded = list(of.handler.load(connection, [attempt.subject]))  # with the steps of this attempt
        except exc.SQLAlchemyError:
            return False
        part = of.split_off(attempt, loaded[0] if loaded else None)
        resumed = part.start_next()
        assert resumed is not None

        def ended(_: Attempt) -> None:
            self._recorder.hand_over(part)
            self.running.discard(part)

        attempt.set_deadline(math.inf)  # an interrupt now would leave a slice that keeps the claim and never runs
        self.running.add(part)
        self._slices.add(part)
        self._host.event_loop.call(lambda: start_on_loop(self._host, part, resumed, ended))
        return True
