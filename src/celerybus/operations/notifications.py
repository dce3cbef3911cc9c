"""Listing notifications."""

from collections.abc import Callable

from celerybus.model.errors import did_you_mean
from celerybus.operations import records
from celerybus.operations.directory import Directory
from celerybus.operations.events import gaps_of
from celerybus.operations.values import NotificationRecord, Page
from celerybus.store import terms
from celerybus.store.operating import paging, searching, subjects
from celerybus.store.operating.paging import Window
from celerybus.store.operating.subjects import NotificationFilters
from celerybus.store.tables import Kind, notifications


def page(directory: Directory, window: Window, wanted: NotificationFilters, to: str | None) -> Page[NotificationRecord]:
    connection, note = directory.connection, None
    if (sought := wanted.resource_id or to) is None:
        rows, following = subjects.find_notifications(connection, window, wanted)
    else:
        lowest = paging.lowest_since(connection, notifications, window.since)
        hits = searching.find(connection, Kind.CHANNEL, sought, paging.SCAN, window.before, lowest)
        note = " ".join(gaps_of(hits._replace(cut=False))) or None
        found = subjects.recipients(connection, hits.seqs, wanted._replace(resource_id=None), window.since)
        is_to, is_about = _test_for(to), _test_for(wanted.resource_id)
        seqs = [row.seq for row in found if is_to(row.recipient) and is_about(row.resource_id)]
        rows, following = subjects.page_of(connection, Kind.CHANNEL, seqs, window.limit)
        following = following or (hits.seqs[-1] if len(hits.seqs) == paging.SCAN else None)
    if not rows and wanted.template is not None and wanted.template not in (known := subjects.templates(connection)):
        note = f"No stored notification has the template {wanted.template}.{did_you_mean(wanted.template, known)}"
    return Page([records.notification(row) for row in rows], None if following is None else str(following), note)


def _test_for(text: str | None) -> Callable[[str | None], bool]:
    wanted = terms.of_query(text or "")
    return lambda stored: (
        text in (None, stored) or any(each.term in wanted for each in terms.of_field("", stored, phone=True))
    )
