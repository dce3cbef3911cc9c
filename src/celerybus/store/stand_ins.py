"""The unfinished run or notification that a repeated start or send was left to.

It belongs to the repeat's story too, or that would look finished. Kept as a search term, it is pruned with its subject.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, Text, literal, select

from celerybus.store.sql import one_of, upsert
from celerybus.store.tables import SUBJECTS, Kind, terms

t = terms.c


def _term(kind: Kind, cause_id: str) -> str:
    return f"{kind[0]} for {cause_id}"


def add(connection: Connection, kind: Kind, which: ColumnElement[bool], cause_id: str | None) -> None:
    if cause_id is not None:
        c = SUBJECTS[kind].c
        rows = select(literal(_term(kind, cause_id), Text), c.seq, literal(kind.value, Text)).where(
            which, c.finished_at.is_(None), c.causation_id.is_distinct_from(cause_id)
        )
        adding = upsert(connection, terms).from_select(["term", "subject", "kind"], rows)
        connection.execute(adding.on_conflict_do_nothing())


def of(connection: Connection, kind: Kind, cause_ids: Collection[str]) -> dict[int, str]:
    """For each one's `seq`, a cause that it stood in for."""
    causes = {_term(kind, cause_id): cause_id for cause_id in cause_ids}
    rows = connection.execute(select(t.subject, t.term).where(one_of(t.term, "terms")), {"terms": list(causes)})
    return {seq: causes[term] for seq, term in rows}
