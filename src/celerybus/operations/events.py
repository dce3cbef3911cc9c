"""Listing events."""

from celerybus.model.errors import did_you_mean
from celerybus.model.names import checked_pattern, is_wildcard, matches
from celerybus.operations import records
from celerybus.operations.directory import Directory
from celerybus.operations.values import EventRecord, Page
from celerybus.store import terms
from celerybus.store.operating import paging, searching, subjects, survey
from celerybus.store.operating.paging import Window
from celerybus.store.tables import Kind, events

NOT_INDEXED = (
    "Workers have not yet indexed all that is stored, so some of it was searched only by its top-level id fields, "
    "its recipient, resource or key, exactly as spelt."
)

TOO_LARGE = (
    f"Many payloads hold more than the {terms.MOST_TERMS} ids that are indexed, and only the newest of those were "
    "searched to their end."
)


def gaps_of(hits: searching.Hits) -> list[str]:
    return [NOT_INDEXED] * hits.unsearched + [TOO_LARGE] * hits.cut


def page(
    directory: Directory,
    window: Window,
    pattern: str | None,
    reference: str | None,
    state: str | None,
    subscriber: str | None,
) -> Page[EventRecord]:
    connection = directory.connection
    names, note = (None, None) if pattern in (None, "*") else _names_for(directory, checked_pattern(pattern))
    if subscriber is not None:
        own = directory.find(subscriber, Kind.SUBSCRIBER).id
        wanted = [row.pattern for row in survey.all_subscriptions(connection) if row.handler_id == own]
        known = subjects.event_names(connection) if names is None else names
        names = [name for name in known if any(matches(each, name) for each in wanted)]

    only = stopped = None
    if reference is not None:
        most = window.limit + 1 if names is None and state is None and window.since is None else paging.SCAN
        lowest = paging.lowest_since(connection, events, window.since)
        hits = searching.find(connection, Kind.SUBSCRIBER, reference, most, window.before, lowest)
        only = hits.seqs
        stopped = only[-1] if len(only) == most else None
        note = " ".join(gaps_of(hits)) or note
    found = subjects.find_events(connection, window, names, state, only)
    following = found.next or stopped
    due = {seq: row.due_at for seq, row in subjects.in_outbox(connection, [row.seq for row in found.rows]).items()}
    items = [records.event(row, due.get(row.seq)) for row in found.rows]
    return Page(items, None if following is None else str(following), note)


def _names_for(directory: Directory, pattern: str) -> tuple[list[str], str | None]:
    """The stored names that the pattern stands for, and a note if it does not match any as it is."""
    known = subjects.event_names(directory.connection)
    if names := [name for name in known if matches(pattern, name)]:
        return names, None
    if not is_wildcard(pattern) and (names := [name for name in known if matches(f"{pattern}.*", name)]):
        return names, f"No event is named {pattern}, so this shows {pattern}.*"
    families = {f"{name.partition('.')[0]}.*" for name in known if "." in name}
    hint = did_you_mean(pattern, known if "." in pattern and not is_wildcard(pattern) else families)
    return [], f"No stored event matches {pattern}.{hint or did_you_mean(pattern, known)}"
