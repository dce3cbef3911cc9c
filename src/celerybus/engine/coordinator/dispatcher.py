"""In a worker's main process: wakes whatever is due, which makes up for any lost message."""

import time
from collections import Counter
from collections.abc import Callable

from celerybus.engine import troubles
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.coordinator.sorter import Sorter
from celerybus.engine.handler import Registry
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model.priorities import Priority
from celerybus.store import deliveries, run_signals, wake_ups
from celerybus.store.database import Database
from celerybus.store.wake_ups import Lane

_PERIOD = 0.25

# Younger than this, a wake-up may just be on its way into or out of the broker.
_OVERDUE_WAKE_UP = 1.0
_BROKER_TROUBLE_LASTS = 10.0
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 2.0


class Dispatcher:
    def __init__(
        self, database: Database, sender: WakeUpSender, handlers: Registry, announce: Callable[[int], None]
    ) -> None:
        """`announce` is told when events wait to be fanned out."""
        self._database, self._wake_up_sender, self._handlers = database, sender, handlers
        self._announce = announce
        self.sorter = Sorter(database, handlers)
        self.background = BackgroundLoop("dispatcher", self._dispatch)

    def _dispatch(self) -> float:
        began = time.monotonic()
        survey, unwoken, on_their_way = self._look()
        looking_took = time.monotonic() - began
        if survey.next_due_in is not None and survey.next_due_in <= 0:
            with self._database.contended() as connection:
                deliveries.promote(connection)
                run_signals.act_on_due(connection)
            survey, unwoken, on_their_way = self._look()
        if survey.events_wait:
            self._announce(Priority.LOWEST)
        self.sorter.consider(survey)
        self._wake_up_sender.now(unwoken)
        self._replace_lost(on_their_way)

        # Looking gets slow where an open transaction keeps dead rows, and must not crowd out the work.
        pause = min(max(_PERIOD, 20 * looking_took), _LONGEST_PAUSE)
        if survey.next_due_in is not None:
            pause = min(pause, max(survey.next_due_in, _SHORTEST_PAUSE, 5 * looking_took))
        return pause

    def _look(self) -> tuple[deliveries.Survey, set[Lane], dict[Lane, float]]:
        with self._database.transaction(writes=False) as connection:
            survey = deliveries.survey(connection)
            if not survey.deliveries_wait:
                return survey, set(), {}
            known = {handler.id for handler in self._handlers}
            ages = {lane: age for lane, age in wake_ups.ages(connection).items() if lane.handler_id in known}
            return survey, deliveries.due_lanes(connection, known, woken_too=False), ages

    def _replace_lost(self, ages: dict[Lane, float]) -> None:
        """A wake-up may wait long in a starved queue. It is only lost if the queue is too short to hold it."""
        overdue = [lane for lane, age in ages.items() if age > _OVERDUE_WAKE_UP]
        expected = Counter(lane.level for lane in ages)
        short = set()
        for level in {lane.level for lane in overdue}:
            waiting = self._wake_up_sender.publisher.waiting_at(level)
            if waiting is None:
                troubles.note("broker", "it cannot be reached", lasts=_BROKER_TROUBLE_LASTS)
            elif waiting < expected[level]:
                short.add(level)
        if lost := [lane for lane in overdue if lane.level in short]:
            with self._database.contended() as connection:
                fresh = wake_ups.replace(connection, lost)
            self._wake_up_sender.publish(fresh)
