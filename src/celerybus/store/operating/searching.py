"""Finding events, notifications and runs by the ids and addresses in them."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection

from celerybus.model.names import key_from
from celerybus.store import indexing, terms
from celerybus.store.operating import paging
from celerybus.store.operating.paging import END, Index, walk
from celerybus.store.tables import SUBJECTS, Kind, notifications, references, runs
from celerybus.store.tables import terms as stored_terms

_MOST_READS = 10  # of what is not indexed yet, which for large payloads is fewer rows than a scan allows

n, r, t = notifications.c, runs.c, stored_terms.c


class Hits(NamedTuple):
    seqs: list[int]  # newest first
    unsearched: bool  # rows that no worker has indexed yet were too many to read


def _indexes(kind: Kind, spelling: str) -> list[tuple[ColumnElement[int], Index]]:
    """Those that are written with the row, and so have it as it was spelt."""
    if kind is Kind.SUBSCRIBER:
        return [(references.c.event_seq, Index(references.c.reference, key_from(spelling)))]
    if kind is Kind.WORKFLOW:
        return [(r.seq, Index(r["key"], spelling, [r["key"].is_not(None)]))]
    return [
        (n.seq, Index(n.resource_id, spelling, [n.resource_id.is_not(None)])),
        (n.seq, Index(n.recipient, spelling)),
    ]


def find(connection: Connection, kind: Kind, text: str, limit: int, before: int = END, lowest: int = 0) -> Hits:
    wanted = terms.of_query(text)
    up_to = indexing.indexed_up_to(connection, kind)  # first, so that what is indexed meanwhile is found either way
    found, unsearched = _among_unindexed(connection, kind, wanted, max(up_to, lowest - 1), before)
    for spelling in wanted | {text}:
        for seq, index in _indexes(kind, spelling):
            found.update(connection.scalars(walk(connection, seq, index, lowest, before).limit(limit)))
    for term in wanted:
        query = walk(connection, t.subject, Index(t.term, indexing.as_stored(kind, term)), lowest, before)
        found.update(connection.scalars(query.limit(limit)))
    return Hits(sorted(found, reverse=True)[:limit], unsearched)


def _among_unindexed(
    connection: Connection, kind: Kind, wanted: Collection[str], after: int, before: int
) -> tuple[set[int], bool]:
    seq, found, room = SUBJECTS[kind].c.seq, set[int](), paging.SCAN
    for _ in range(_MOST_READS):
        rows = indexing.read(connection, kind, walk(connection, seq, None, after + 1, before).limit(room))
        if not rows:
            break
        found |= {row.seq for row in rows if any(each.term in wanted for each in indexing.terms_of(kind, row))}
        before, room = rows[-1].seq, room - len(rows)
    return found, connection.scalar(walk(connection, seq, None, after + 1, before).limit(1)) is not None
