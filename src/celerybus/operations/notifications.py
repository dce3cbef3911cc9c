"""Listing notifications."""

from celerybus.model.errors import did_you_mean
from celerybus.operations import records
from celerybus.operations.directory import Directory
from celerybus.operations.events import NOT_INDEXED
from celerybus.operations.values import NotificationRecord, Page
from celerybus.store import terms
from celerybus.store.operating import paging, searching, subjects
from celerybus.store.operating.paging import Window
from celerybus.store.operating.subjects import NotificationFilters
from celerybus.store.tables import Kind, notifications


def page(directory: Directory, window: Window, wanted: NotificationFilters, to: str | None) -> Page[NotificationRecord]:
    connection, note = directory.connection, None
    if to is None:
        rows, following = subjects.find_notifications(connection, window, wanted)
    else:
        lowest = paging.lowest_since(connection, notifications, window.since)
        hits = searching.find(connection, Kind.CHANNEL, to, paging.SCAN, window.before, lowest)
        spellings, note = terms.of_query(to), NOT_INDEXED if hits.unsearched else None
        found = subjects.recipients(connection, hits.seqs, wanted, window.since)
        seqs = [seq for seq, recipient in found if recipient == to or terms.spellings(recipient) & spellings]
        rows, following = subjects.page_of(connection, Kind.CHANNEL, seqs, window.limit)
        following = following or (hits.seqs[-1] if len(hits.seqs) == paging.SCAN else None)
    if not rows and wanted.template is not None and wanted.template not in (known := subjects.templates(connection)):
        note = f"No stored notification has the template {wanted.template}.{did_you_mean(wanted.template, known)}"
    return Page([records.notification(row) for row in rows], None if following is None else str(following), note)
