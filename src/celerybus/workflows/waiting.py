"""Waits for an event, and records the one decision: that event, or the timeout."""

from typing import Any

from sqlalchemy import Connection

from celerybus.store import run_signals, waits
from celerybus.store.runs import StepStatus
from celerybus.workflows.history import Entry
from celerybus.workflows.journal import Journal
from celerybus.workflows.wait import TIMED_OUT, Wait


def decide(journal: Journal, wait: Wait, entry: Entry) -> Entry:
    """Returns the finished entry, unless the run is parked."""
    run, position = journal.run, entry.position
    if not entry.record.status:
        entry = entry.having(StepStatus.WAITING, wait.shown, ago=-wait.timeout)
        journal.commit_alone(entry, also=lambda connection: waits.register(connection, run, position, wait.wanted))

    def oldest(connection: Connection) -> waits.Found | None:
        return waits.oldest(connection, run, position, wait.wanted)

    def look(connection: Connection) -> tuple[float, Any]:
        left = waits.seconds_left(connection, run.seq, position)  # first, so that an event that was in time is seen
        found = oldest(connection)
        return left, found and waits.read_event(connection, found.seq)

    while True:
        journal.stop_if_undoing()
        left, event = journal.read(look)
        if event is not None or left <= 0:
            break
        journal.park(run_signals.FOR_AN_EVENT, left, lambda connection: oldest(connection) is None)

    def end(connection: Connection) -> None:
        waits.end(connection, run.seq, position)
        if event is not None:
            waits.take(connection, run, event.seq)

    entry = entry.having(StepStatus.DONE, TIMED_OUT if event is None else wait.record_of(event))
    journal.commit_alone(entry, also=end)
    return entry
