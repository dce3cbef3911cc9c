"""Finding events, notifications and runs by the ids and addresses in them."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, select

from celerybus.model.names import key_from
from celerybus.store import indexing, terms
from celerybus.store.operating import paging
from celerybus.store.operating.paging import END, AnyRow, Index, walk
from celerybus.store.sql import among
from celerybus.store.tables import SUBJECTS, Kind, notifications, references, runs
from celerybus.store.tables import terms as stored_terms

_MOST_READS = 10  # of what is not indexed yet, which for large payloads is fewer rows than a scan allows
_MOST_READS_OF_CUT = 2
_LARGE = 1000
_SEPARATORS = str.maketrans("", "", " ().-")

n, r, t = notifications.c, runs.c, stored_terms.c


class Hits(NamedTuple):
    seqs: list[int]  # newest first
    unsearched: bool  # rows that no worker has indexed yet were too many to read
    cut: bool  # so were the rows with more ids than the index holds


def _indexes(kind: Kind, spelling: str) -> list[tuple[ColumnElement[int], Index]]:
    """Those that are written with the row, and so have it as it was spelt."""
    if kind is Kind.SUBSCRIBER:
        return [(references.c.event_seq, Index(references.c.reference, key_from(spelling)))]
    if kind is Kind.WORKFLOW:
        return [(r.seq, Index(r["key"], spelling, [r["key"].is_not(None)]))]
    return [
        (n.seq, Index(n.resource_id, spelling, [n.resource_id.is_not(None)])),
        (n.seq, Index(n.recipient, spelling)),
        (n.seq, Index(n.provider_id, spelling, [n.provider_id.is_not(None)])),
    ]


def find(connection: Connection, kind: Kind, text: str, limit: int, before: int = END, lowest: int = 0) -> Hits:
    wanted = terms.of_query(text)
    up_to = indexing.indexed_up_to(connection, kind)  # first, so that what is indexed meanwhile is found either way
    own_seq = SUBJECTS[kind].c.seq

    def unindexed(below: int) -> Select[int]:
        return walk(connection, own_seq, None, max(up_to + 1, lowest), below)

    def cut(below: int) -> Select[int]:
        index = Index(t.term, indexing.as_stored(kind, terms.CUT))
        seqs = connection.scalars(walk(connection, t.subject, index, lowest, below).limit(paging.SCAN)).all()
        return select(own_seq).where(among(own_seq, seqs)).order_by((own_seq + 0).desc())

    found, unsearched = _read_through(connection, kind, wanted, unindexed, before, _MOST_READS)
    large, too_many = _read_through(connection, kind, wanted, cut, before, _MOST_READS_OF_CUT)
    found |= large
    for spelling in wanted | {text, terms.unquoted(text)} - {""}:
        for seq, index in _indexes(kind, spelling):
            found.update(connection.scalars(walk(connection, seq, index, lowest, before).limit(limit)))
    for term in wanted:
        query = walk(connection, t.subject, Index(t.term, indexing.as_stored(kind, term)), lowest, before)
        found.update(connection.scalars(query.limit(limit)))
    return Hits(sorted(found, reverse=True)[:limit], unsearched, too_many)


def fields_with(kind: Kind, row: AnyRow, wanted: Collection[str]) -> list[str]:
    """Where the row has any of the terms, even beyond those that the index holds."""
    if not _may_hold(kind, row, wanted):
        return []
    return list(dict.fromkeys(each.field for each in indexing.terms_of(kind, row, whole=True) if each.term in wanted))


def text_of(kind: Kind, row: AnyRow) -> str:
    return " ".join(getattr(row, name) or "" for name in indexing.COLUMNS[kind])


def _may_hold(kind: Kind, row: AnyRow, wanted: Collection[str]) -> bool:
    """Looking through a large text is much quicker than taking it apart."""
    text = text_of(kind, row).casefold()
    if len(text) < _LARGE or not text.isascii() or "$int" in text:
        return True
    bare = text.translate(_SEPARATORS)
    return any(term.translate(_SEPARATORS) in bare for term in wanted)


def _read_through(
    connection: Connection,
    kind: Kind,
    wanted: Collection[str],
    below: Callable[[int], Select[int]],
    before: int,
    reads: int,
) -> tuple[set[int], bool]:
    """Also returns whether rows are left unread."""
    found, room = set[int](), paging.SCAN
    for _ in range(reads):
        if not room:
            break
        if not (rows := indexing.read(connection, kind, below(before).limit(room))):
            return found, False
        found |= {row.seq for row in rows if fields_with(kind, row, wanted)}
        before, room = rows[-1].seq, room - len(rows)
    return found, connection.scalar(below(before).limit(1)) is not None
