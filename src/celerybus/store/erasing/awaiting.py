"""The events that are delivered to every subscriber, but that an unfinished run may yet take."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sqlalchemy import Connection, func, select

from celerybus.model.awaited import match_in
from celerybus.store import loading, terms, waits
from celerybus.store.erasing.reading import batches
from celerybus.store.erasing.unfinished import AWAITED, Need
from celerybus.store.runs import CANCELS
from celerybus.store.sql import among, one_of
from celerybus.store.tables import deliveries, events, runs, taken_events, watches
from celerybus.store.tables import waits as registered

e, r, t, w = events.c, runs.c, taken_events.c, registered.c


def needs(ids_by_event: Mapping[int, list[str]], run_seqs: Collection[int], connection: Connection) -> list[Need]:
    """For one of these runs, for one that waits for the event now, or for one that was given an id in the event."""
    if not (wanted := waits.still_wanted(connection, ids_by_event)):
        return []
    came = select(e.seq, e.name, func.coalesce(e.due_at, e.created_at).label("at")).where(e.cancelled_at.is_(None))
    found = {row.seq: row for row in connection.execute(came.where(among(e.seq, wanted)))}
    names = {"names": list({row.name for row in found.values()})}
    watching = connection.execute(select(watches).where(one_of(watches.c.name, "names")), names).all()
    watched = {(row.handler_id, row.name) for row in watching}
    taking = select(t.root_seq, t.event_seq).where(among(t.event_seq, wanted))
    taken = {tuple(row) for row in connection.execute(taking)}

    by_run = _waiting_now(connection, {seq: row.name for seq, row in found.items()}, watching)
    by_id = defaultdict(set)
    for seq in found:
        for term in (term for each in ids_by_event[seq] for term in terms.spellings(each)):
            by_id[term].add(seq)

    result = {}
    for run in _unfinished_roots(connection, {row.handler_id for row in watching}):
        given = terms.of_field("key", run.key) + terms.of_stored(run.arguments, arguments=True)
        related = by_run[run.seq].union(*(by_id.get(each.term, ()) for each in given))
        for event in found.values() if run.seq in run_seqs else (found[seq] for seq in related):
            is_watched = (run.handler_id, event.name) in watched and run.created_at <= event.at
            if is_watched and (run.seq, event.seq) not in taken:
                result[event.seq] = Need(event.seq, AWAITED, run.handler_id)
    return list(result.values())


def _waiting_now(
    connection: Connection, names: Mapping[int, str], watching: Collection[Any]
) -> defaultdict[int, set[int]]:
    """For each root, the events that meet a wait of its own or of a branch."""
    shapes = {(row.name, row.shape, row.fields) for row in watching if row.fields is not None}
    meeting: defaultdict[str, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for seq, payload in loading.payloads_of(connection, list(names)):
        for name, shape, fields in shapes:
            if name == names[seq] and (match := match_in(payload, json.loads(fields))) is not None:
                meeting[shape][match].add(seq)
    root = select(func.coalesce(r.root_seq, r.seq)).where(r.seq == w.run_seq).scalar_subquery()
    by_run: defaultdict[int, set[int]] = defaultdict(set)
    for shape, by_match in meeting.items():
        query = select(root, w.match).where(w.shape == shape, one_of(w.match, "matches"), w.position != CANCELS)
        for run_seq, match in connection.execute(query, {"matches": list(by_match)}):
            by_run[run_seq] |= by_match[match]
    return by_run


def _unfinished_roots(connection: Connection, handler_ids: Collection[int]) -> Iterator[Any]:
    d = deliveries.c
    roots = select(r.seq, r.handler_id, r.key, r.arguments, r.created_at).where(r.parent_seq.is_(None))
    for seqs in batches(connection.scalars(select(d.subject).where(among(d.handler_id, handler_ids))).all()):
        yield from connection.execute(roots.where(among(r.seq, seqs))).all()
