"""Listing deliveries. The four kinds number their subjects apart, so a cursor holds a position for each."""

import heapq
import re
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from celerybus.model.errors import BusError
from celerybus.operations import failures, records
from celerybus.operations.directory import Directory, delivery_id
from celerybus.operations.values import FINISHED_STATES, UNFINISHED_STATES, Delivery, Page
from celerybus.store import attempts as stored_attempts
from celerybus.store.operating import listing, subjects
from celerybus.store.operating.paging import AnyRow, Window, lowest_since
from celerybus.store.tables import SUBJECTS, Kind

Position = tuple[int, int]  # subject and handler

_KINDS = {kind[0]: kind for kind in Kind}
_POSITION = re.compile(rf"([{''.join(_KINDS)}])([0-9]{{1,18}})\.([0-9]{{1,9}})")
_TOP = (10**18 - 1, 0)
_EXHAUSTED = (0, 0)


class Wanted(NamedTuple):
    state: str | None
    group: str | None  # of failures


def of_subjects(directory: Directory, kind: Kind, rows: Sequence[AnyRow]) -> dict[Position, Delivery]:
    """Every delivery of these subjects, finished or not."""
    connection, by_seq = directory.connection, {row.seq: row for row in rows}
    owners = directory.ids_of(kind)
    found: dict[Position, Delivery] = {}

    def add(row: AnyRow, state: str, *rest: object) -> None:
        handler, subject = directory.by_id[row.handler_id], by_seq[row.subject]
        found[row.subject, row.handler_id] = Delivery(
            delivery_id(row.handler_id, row.subject),
            kind,
            handler.name,
            state,
            handler.paused,
            subject.id,
            records.in_brief(kind, subject),
            subject.created_at,
            *rest,  # type: ignore[arg-type]
        )

    if rows:
        # In the order in which work moves, so that one which finishes meanwhile is seen.
        unfinished = listing.unfinished(connection, owners, by_seq)
        for row in stored_attempts.endings(connection, owners, by_seq):
            add(row, row.outcome, row.finished_at, row.number, None if row.outcome == "done" else row.detail, None)
        for row in unfinished:
            attempts, version = row.failures + row.crashes, failures.version_of(kind, row)
            add(row, row.standing, row.due_at, attempts, row.error, row.key or None, version)
    return found


def page(
    directory: Directory, handler_ids: Collection[int], wanted: Wanted, window: Window, before: str | None
) -> Page[Delivery]:
    cursor, state = _parse(before), wanted.state
    busy = set(listing.busy_handlers(directory.connection))
    streams, lasts = [], {}
    for kind in Kind:
        owners = [each for each in directory.ids_of(kind) if each in handler_ids]
        positions, stopped = _positions(directory, kind, owners, busy, wanted, window, cursor[kind])
        rows = subjects.load(directory.connection, kind, {subject for subject, _ in positions})
        found = of_subjects(directory, kind, rows)
        # A delivery may have moved on, or been replayed, since it was in that state.
        stream = [(found[at], kind, at) for at in positions if at in found and state in (None, found[at].state)]
        streams.append(stream)
        lasts[kind] = (stream[-1][2] if stream else None, positions[-1] if len(positions) > window.limit else stopped)

    merged = heapq.merge(*streams, key=lambda entry: entry[0].created_at, reverse=True)
    taken = list(islice(merged, window.limit))
    cursor |= {kind: position for _, kind, position in taken}
    for kind, (last_found, searched_to) in lasts.items():
        if last_found in (None, cursor[kind]):
            cursor[kind] = searched_to
    following = "-".join(f"{kind[0]}{at[0]}.{at[1]}" for kind, at in cursor.items() if at != _EXHAUSTED)
    return Page([delivery for delivery, _, _ in taken], following or None)


def _positions(
    directory: Directory, kind: Kind, owners: list[int], busy: set[int], wanted: Wanted, window: Window, below: Position
) -> tuple[list[Position], Position]:
    """One more than a page if there are that many, and the position down to which every handler was searched."""
    connection, limit, state = directory.connection, window.limit + 1, wanted.state
    if not owners or below == _EXHAUSTED:
        return [], _EXHAUSTED
    lowest = 0 if state in UNFINISHED_STATES else lowest_since(connection, SUBJECTS[kind], window.since)
    positions, stopped = set(), _EXHAUSTED
    for owner in owners:
        before = below[0] + (owner < below[1])
        seqs: list[int] = []
        if wanted.group is not None:
            rows = listing.failing(connection, owner, state, before, window.since)
            positions |= {(row.subject, owner) for row in rows if failures.group_id(owner, row.error) == wanted.group}
            stopped = (rows[-1].subject, 0) if len(rows) == listing.SCAN_OF_FAILURES else stopped
            continue
        if state not in FINISHED_STATES and owner in busy:
            seqs += listing.unfinished_subjects(connection, owner, state, before, window.since, limit)
        if state not in UNFINISHED_STATES:
            attempted, gave_up_at = listing.attempted_subjects(connection, owner, state, lowest, before, limit)
            seqs += attempted
            stopped = max(stopped, (gave_up_at or 0, 0))
        positions |= {(seq, owner) for seq in seqs}
    return sorted((position for position in positions if position > stopped), reverse=True)[:limit], stopped


def _parse(cursor: str | None) -> dict[Kind, Position]:
    if cursor is None:
        return dict.fromkeys(Kind, _TOP)
    positions = dict.fromkeys(Kind, _EXHAUSTED)
    for part in cursor.split("-"):
        if not (found := _POSITION.fullmatch(part)):
            raise BusError(f"{cursor!r:.80} is not a cursor in a listing of deliveries.")
        positions[_KINDS[found[1]]] = (int(found[2]), int(found[3]))
    return positions
