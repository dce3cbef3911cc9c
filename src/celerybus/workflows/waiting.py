"""Waits for an event, and records the one decision: that event, or the timeout."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection

from celerybus.store import awaited_events, branches, loading, run_signals, waits
from celerybus.store.runs import StepStatus
from celerybus.workflows.history import Entry
from celerybus.workflows.journal import Journal
from celerybus.workflows.signals import for_a_fix
from celerybus.workflows.wait import TIMED_OUT, Wait


def decide(journal: Journal, wait: Wait, entry: Entry, joined: Collection[int]) -> Entry:
    """Returns the finished entry, unless the run is parked. `joined` are the forks whose results it has been given."""
    run, position = journal.run, entry.position

    def begin(connection: Connection) -> None:
        waits.register(connection, run, position, wait.wanted)
        if joined:
            awaited_events.inherit_taken(connection, run, branches.below(connection, run.seq, joined))

    def has_nothing_come(connection: Connection) -> bool:
        return awaited_events.oldest(connection, run, position, wait.wanted) is None

    def look(connection: Connection) -> tuple[float, Any]:
        left = awaited_events.seconds_left(connection, run.seq, position)  # first, so an event that was in time is seen
        found = awaited_events.oldest_certain(connection, run, position, wait.wanted)
        return left[0][0], found and next(iter(loading.load_events(connection, [found.seq])), None)

    def end(connection: Connection) -> None:
        waits.end(connection, run.seq, position)
        if event is not None:
            awaited_events.take(connection, run, event.seq)

    if not entry.record.status:
        with for_a_fix():
            wait.refuse_if_hopeless()
        entry = entry.having(StepStatus.WAITING, wait.shown, ago=-wait.timeout)
        journal.commit_alone(entry, also=begin)
    while True:
        journal.stop_if_undoing()
        left, event = journal.read(look)
        if event is not None or left <= 0:
            break
        journal.park(run_signals.FOR_AN_EVENT, left, has_nothing_come)
    entry = entry.having(StepStatus.DONE, TIMED_OUT if event is None else wait.record_of(event))
    journal.commit_alone(entry, also=end)
    return entry
