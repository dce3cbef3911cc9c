"""Subjects with their deliveries, which stories and their summaries are made of."""

from collections.abc import Collection
from dataclasses import replace

from celerybus.operations import deliveries, records
from celerybus.operations.directory import Directory
from celerybus.operations.values import Attempt, Story
from celerybus.store import attempts as stored_attempts
from celerybus.store.operating import subjects
from celerybus.store.tables import Kind

MOST_ATTEMPTS = 100

# What each kind of subject may cause.
EFFECTS = (Kind.CHANNEL, Kind.WORKFLOW, Kind.SUBSCRIBER)


def chapters(directory: Directory, kind: Kind, seqs: Collection[int], *, history: bool = True) -> dict[int, Story]:
    """By `seq`, newest first. What has just been pruned is left out."""
    connection = directory.connection
    rows = subjects.load(connection, kind, seqs)
    # In the order in which work moves.
    waiting = subjects.in_outbox(connection, seqs) if rows and kind is Kind.SUBSCRIBER else {}
    found = {
        row.seq: Story(
            records.subject(directory, kind, row),
            [],
            row.seq not in waiting,
            waiting[row.seq].due_at if row.seq in waiting else None,
        )
        for row in rows
    }
    for (seq, handler_id), delivery in sorted(
        deliveries.of_subjects(directory, kind, rows).items(), key=lambda pair: pair[1].handler
    ):
        attempts = [
            Attempt(each.number, each.outcome, each.finished_at, each.duration, each.detail, each.traceback)
            for each in (stored_attempts.latest(connection, handler_id, seq, MOST_ATTEMPTS) if history else ())
        ]
        found[seq].deliveries.append(replace(delivery, history=attempts))
    return found
