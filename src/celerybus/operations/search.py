"""Searching for an id or address, and answering what became of it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from celerybus.model.names import key_from, references_in
from celerybus.operations import records, stories, summaries
from celerybus.operations.directory import Directory
from celerybus.operations.events import gaps_of
from celerybus.operations.masking import shown
from celerybus.operations.values import Answer, Line, Match, Matches, Story
from celerybus.store import indexing, terms
from celerybus.store.operating import searching, subjects
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind

MOST_MATCHES = 1000  # of each kind
STORIES = 10  # on a page

WHAT_IS_SEARCHED = (
    "The search takes a whole id or address, in any case, in a payload, a notification or a run's arguments. "
    "A plain number counts in a field with a name such as id, order_id, order or number."
)

_READ_AT_ONCE = 50  # each may hold a megabyte


class _Hit(NamedTuple):
    kind: Kind
    head: AnyRow
    about: str
    fields: list[str]


class _Hits(NamedTuple):
    found: list[_Hit]  # newest first within a kind
    truncated: bool
    gaps: list[str]


def matches(directory: Directory, text: str, limit: int) -> Matches:
    hits = _search(directory, text, limit)
    found = [
        records.subject(directory, kind, row)
        for kind in Kind
        for row in subjects.load(directory.connection, kind, [hit.head.seq for hit in hits.found if hit.kind is kind])
    ]
    return Matches(
        [item for item in found if item.kind == "event"],
        [item for item in found if item.kind == "notification"],
        [item for item in found if item.kind == "run"],
        [item for item in found if item.kind == "tick"],
        hits.truncated,
        {hit.head.id: hit.fields for hit in hits.found},
        hits.gaps,
    )


def answer(directory: Directory, text: str, field: str | None, page: int, retention: float) -> Answer:
    hits = _search(directory, text, MOST_MATCHES)
    chosen = [hit for hit in hits.found if field is None or field in hit.fields]
    chosen.sort(key=lambda hit: hit.head.created_at, reverse=True)
    why = {hit.head.id: Match(hit.head.id, hit.about, field or ", ".join(hit.fields)) for hit in chosen}
    summary = summaries.summarize(directory, [(hit.kind, hit.head, why[hit.head.id]) for hit in chosen], retention)
    summary.gaps.extend(hits.gaps)
    if hits.truncated:
        summary.gaps.append(f"Only the newest {MOST_MATCHES:,} matches of each kind were looked at.")

    firsts = [hit for hit in chosen if hit.head.causation_id not in why]
    shown = firsts[(page - 1) * STORIES :][:STORIES]
    told = [story for hit in shown if (story := stories.tell(directory, hit.kind, hit.head.seq))]
    inside = {effect for story in told for effect in _ids_below(story)}
    lines = [Line(story, why[story.subject.id]) for story in told if story.subject.id not in inside]
    fields = Counter(name for hit in hits.found for name in hit.fields)
    return Answer(summary, lines, len(firsts) > page * STORIES, dict(fields.most_common()))


def _ids_below(story: Story) -> Iterator[str]:
    for effect in story.caused:
        yield effect.subject.id
        yield from _ids_below(effect)


def _search(directory: Directory, text: str, limit: int) -> _Hits:
    connection, wanted = directory.connection, terms.of_query(text)
    found: dict[str, _Hit] = {}
    truncated, gaps, as_spelt = False, list[str](), set[str]()
    bare = terms.unquoted(text).lstrip("# ")
    for kind in indexing.COLUMNS:
        hits = searching.find(connection, kind, text, limit + 1)
        truncated |= len(hits.seqs) > limit
        gaps += gaps_of(hits)
        seqs = hits.seqs[:limit]
        heads = {row.seq: row for row in subjects.heads(connection, kind, seqs)} if seqs else {}
        for start in range(0, len(seqs), _READ_AT_ONCE):
            for row in subjects.load(connection, kind, seqs[start : start + _READ_AT_ONCE]):
                found[row.id] = _Hit(
                    kind, heads[row.seq], records.in_brief(kind, row), _fields(kind, row, text, wanted)
                )
                if bare in searching.text_of(kind, row):
                    as_spelt.add(row.id)
    # AB-12 and ab-12 may be two orders.
    if as_spelt and bare.lower() != bare.upper() and "@" not in bare and wanted == {bare.casefold()}:
        for other in found.keys() - as_spelt:
            found[other] = found[other]._replace(fields=[f"{name} (in another case)" for name in found[other].fields])
    for spelling in sorted(wanted | {text}):
        if own := stories.lookup(directory, spelling):
            found[own[1].id] = _Hit(*own, records.in_brief(*own), ["own id"])
    return _Hits(list(found.values()), truncated, list(dict.fromkeys(gaps)))


def _fields(kind: Kind, row: AnyRow, text: str, wanted: set[str]) -> list[str]:
    fields = searching.fields_with(kind, row, wanted)
    if not fields and kind is Kind.SUBSCRIBER and isinstance(data := shown(row.payload), dict):
        # A top-level id is found as it was spelt, even if it is too long to have a term.
        fields = [name for name, value in data.items() if {key_from(text), *wanted} & {*references_in({name: value})}]
    return fields
