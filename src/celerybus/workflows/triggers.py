"""`cancel_on=` and `deadline=`, as the run itself sees to them.

Workers also act on both while the run waits. But they may be behind, or there may be none.
"""

import math
import time

from sqlalchemy import Connection

from celerybus.model import undo_reasons
from celerybus.store import awaited_events, runs, waits
from celerybus.store.runs import CANCELS
from celerybus.workflows.journal import Journal
from celerybus.workflows.start import Startable


class Triggers:
    def __init__(self, journal: Journal, workflow: Startable) -> None:
        self._journal, self._run = journal, journal.run
        self._cancelling = workflow.cancelling(self._run.key) if self._run.key is not None else []
        late = self._run.past_deadline
        self._deadline = math.inf if late is None else time.monotonic() - late

    def check(self) -> None:
        self._check_deadline()
        if not (self._cancelling or self._run.has_cancel_on) or self._journal.undo_reason is not None:
            return
        is_registered, found = self._journal.read(self._look)
        if not is_registered:
            self._journal.coordinate(self._register)
            _, found = self._journal.read(self._look)
        if found is not None:
            self._cancel(undo_reasons.by_event(found.name, found.id))

    def _check_deadline(self) -> None:
        if self._journal.undo_reason is None and time.monotonic() >= self._deadline:
            self._cancel(undo_reasons.DEADLINE)

    def _look(self, connection: Connection) -> tuple[bool, awaited_events.Found | None]:
        if not waits.are_registered(connection, self._run.seq, CANCELS, self._cancelling):
            return False, None
        return True, awaited_events.oldest_certain(connection, self._run, CANCELS, self._cancelling)

    def _register(self, connection: Connection) -> None:
        waits.end(connection, self._run.seq, CANCELS)
        waits.register(connection, self._run, CANCELS, self._cancelling)

    def _cancel(self, reason: str) -> None:
        self._journal.note(lambda connection: runs.begin_undo(connection, self._run.seq, reason), progressed=True)
