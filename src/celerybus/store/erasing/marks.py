"""Marks lead the next erasure to a record whose source has been erased already."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, select

from celerybus.store.erasing.reading import Transactions, rows
from celerybus.store.sql import among, upsert
from celerybus.store.tables import SUBJECTS, Kind, erasure_marks

m = erasure_marks.c


def everything(transactions: Transactions) -> Iterator[Any]:
    return rows(transactions, erasure_marks, ["kind", "subject", "digest"], ["fields"], None, "is_shared")


def add(marks: Sequence[Mapping[str, object]], connection: Connection) -> None:
    connection.execute(upsert(connection, erasure_marks).on_conflict_do_nothing(), list(marks))


def remove(connection: Connection, kind: Kind, seqs: Collection[int]) -> None:
    connection.execute(delete(erasure_marks).where(m.kind == kind, among(m.subject, seqs)))


def remove_those_of_pruned(connection: Connection) -> None:
    for kind, table in SUBJECTS.items():
        is_gone = select(table.c.seq).where(table.c.seq == m.subject).scalar_subquery().is_(None)
        connection.execute(delete(erasure_marks).where(m.kind == kind, is_gone))
