"""All that came of one event, notification, run or tick."""

from collections import deque
from dataclasses import replace

from celerybus.operations import deliveries, records
from celerybus.operations.directory import Directory, NotFound, parse_delivery_id
from celerybus.operations.values import Attempt, Story
from celerybus.store.operating import listing, subjects
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind

MOST_SUBJECTS = 60
MOST_ATTEMPTS = 100


def lookup(directory: Directory, any_id: str) -> tuple[Kind, AnyRow] | None:
    """The subject with this id, or that of the delivery with it."""
    if (parsed := parse_delivery_id(any_id)) is None:
        return subjects.with_id(directory.connection, any_id)
    if handler := directory.by_id.get(parsed[0]):
        for row in subjects.load(directory.connection, Kind(handler.kind), [parsed[1]]):
            return Kind(handler.kind), row
    return None


def require(directory: Directory, any_id: str) -> tuple[Kind, AnyRow]:
    if found := lookup(directory, any_id):
        return found
    raise NotFound(f"No event, delivery, notification, run or tick has the id {any_id!r:.80}. It may have been pruned.")


def story(directory: Directory, any_id: str) -> Story:
    """Nearest effects first, until there are too many to read."""
    root = _chapter(directory, *require(directory, any_id))
    room, pending = MOST_SUBJECTS, deque([root])
    while pending:
        parent = pending.popleft()
        if parent.subject.kind == "notification":
            continue
        for kind in (Kind.CHANNEL, Kind.WORKFLOW, Kind.SUBSCRIBER):
            rows = subjects.caused_by(directory.connection, kind, parent.subject.id, room + 1)
            parent.truncated |= len(rows) > room
            parent.caused += [_chapter(directory, kind, row) for row in rows[:room]]
            room -= len(rows[:room])
        parent.caused.sort(key=lambda child: child.subject.created_at)
        pending += parent.caused
    return root


def _chapter(directory: Directory, kind: Kind, row: AnyRow) -> Story:
    connection = directory.connection
    waiting = subjects.in_outbox(connection, row.seq) if kind is Kind.SUBSCRIBER else None
    told = []
    for (seq, handler_id), delivery in deliveries.of_subjects(directory, kind, [row]).items():
        history = [
            Attempt(each.number, each.outcome, each.finished_at, each.duration, each.detail, each.traceback)
            for each in listing.latest_attempts(connection, handler_id, seq, MOST_ATTEMPTS)
        ]
        told.append(replace(delivery, history=history))
    told.sort(key=lambda delivery: delivery.handler)
    return Story(records.subject(directory, kind, row), told, waiting is None, waiting.due_at if waiting else None)
