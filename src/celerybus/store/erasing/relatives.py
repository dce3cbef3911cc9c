"""The records that may have been given what another record holds."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, bindparam, select

from celerybus.store.erasing.reading import PAGE, Transactions, rows
from celerybus.store.sql import among, one_of
from celerybus.store.tables import SUBJECTS, Kind, runs, taken_events

r = runs.c


def caused_by(transactions: Transactions, kind: Kind, cause_ids: Collection[str]) -> Iterator[Any]:
    """Each one's `seq`, `causation_id` and `cause`."""
    c = SUBJECTS[kind].c
    # `+ 0`, so that the index of causes is read, and not the whole table in the order of `seq`.
    query = select(c.seq, c.causation_id, c.cause).where(
        one_of(c.causation_id, "causes"), c.causation_id.is_not(None), c.seq + 0 > bindparam("after")
    )

    def page_after(after: int, connection: Connection) -> Sequence[Any]:
        given = {"causes": list(cause_ids), "after": after}
        return connection.execute(query.order_by(c.seq + 0).limit(10 * PAGE), given).all()

    page = transactions.read(partial(page_after, 0))
    yield from page
    while len(page) == 10 * PAGE:
        page = transactions.read(partial(page_after, page[-1].seq))
        yield from page


def branches_of(transactions: Transactions, seqs: Collection[int]) -> Iterator[Any]:
    """Each one's `seq` and `parent_seq`."""
    return rows(
        transactions, runs, ["parent_seq", "fork_position", "fork_index"], ["id"], among(r.parent_seq, seqs), "seq"
    )


def parents_of(seqs: Collection[int], connection: Connection) -> Sequence[Any]:
    """Each branch's `seq` and `parent_seq`, and whether it is one of several alike, as in a map."""
    other = runs.alias().c
    is_alike = (other.handler_id + 0 == r.handler_id) & other.step_name.is_not_distinct_from(r.step_name)
    sibling = select(other.seq).where(other.parent_seq == r.parent_seq, other.seq != r.seq, is_alike).limit(1)
    query = select(r.seq, r.parent_seq, sibling.scalar_subquery().is_not(None))
    return connection.execute(query.where(among(r.seq, seqs), r.parent_seq.is_not(None))).all()


def takers_of(event_seqs: Collection[int], connection: Connection) -> Sequence[Any]:
    """A run keeps a copy of each event that it has waited for. Returns each `event_seq` and `run_seq`."""
    t = taken_events.c
    return connection.execute(select(t.event_seq, t.run_seq).where(among(t.event_seq, event_seqs))).all()
