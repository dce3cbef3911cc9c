"""All that came of one event, notification, run or tick."""

from collections import deque

from celerybus.operations import failures, summaries
from celerybus.operations.chapters import EFFECTS, chapters
from celerybus.operations.directory import Directory, NotFound, parse_delivery_id
from celerybus.operations.values import Story
from celerybus.store.operating import subjects
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind

PAGE = 60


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
    if failures.handler_of_group(any_id) is not None:
        raise NotFound(f"{any_id} is a group of failures. `deliveries --group {any_id}` lists it.")
    raise NotFound(f"No event, delivery, notification, run or tick has the id {any_id!r:.80}. It may have been pruned.")


def story(directory: Directory, any_id: str, page: int, retention: float) -> Story:
    kind, row = require(directory, any_id)
    told = tell(directory, kind, row.seq, page)
    if told is None:
        raise NotFound(f"{row.id} has just been pruned.")
    told.summary = summaries.summarize(directory, [(kind, row, None)], retention)
    return told


def tell(directory: Directory, kind: Kind, seq: int, page: int = 1) -> Story | None:
    """One page of its own effects, and then theirs, nearest first, until there are too many to read."""
    root = chapters(directory, kind, [seq]).get(seq)
    if root is None:
        return None
    _add_effects(directory, root, (page - 1) * PAGE, PAGE)
    room, pending = PAGE, deque(root.caused)
    while pending:
        parent = pending.popleft()
        _add_effects(directory, parent, 0, room)
        room -= len(parent.caused)
        pending += parent.caused
    return root


def _add_effects(directory: Directory, parent: Story, skipped: int, room: int) -> None:
    if parent.subject.kind == "notification":
        return
    end = skipped + room
    effects = sorted(
        (row.created_at, kind, row.seq)
        for kind in EFFECTS
        for row in subjects.first_caused_by(directory.connection, kind, parent.subject.id, end + 1)
    )
    shown = [(kind, seq) for _, kind, seq in effects[skipped:end]]
    told = {kind: chapters(directory, kind, [seq for own, seq in shown if own is kind]) for kind in EFFECTS}
    parent.caused = [told[kind][seq] for kind, seq in shown if seq in told[kind]]
    parent.truncated = len(effects) > end
