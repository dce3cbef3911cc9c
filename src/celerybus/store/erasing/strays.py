"""Search terms that have outlived their records, as they do if the first release pruned those."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, Table, case, select, tuple_

from celerybus.store.erasing import reading
from celerybus.store.erasing.reading import Transactions, key_at
from celerybus.store.tables import SUBJECTS, Kind


def of(transactions: Transactions, table: Table) -> Iterator[Any]:
    """Each one's text and `seq`. The database sifts them, since there are several terms for each record."""
    after = None
    while True:
        page, after = transactions.read(partial(_page, table, after))
        yield from page
        if after is None:
            return


def _page(table: Table, after: Sequence[Any] | None, connection: Connection) -> tuple[Sequence[Any], Any]:
    """Also returns the key to go on after."""
    key = list(table.primary_key)
    found = {
        kind.value: select(each.c.seq).where(each.c.seq == key[1]).scalar_subquery() for kind, each in SUBJECTS.items()
    }
    record = case(found, value=table.c.kind) if "kind" in table.c else found[Kind.SUBSCRIBER]
    rest = select(*key) if after is None else select(*key).where(tuple_(*key) > key_at(key, after))
    last = connection.execute(rest.order_by(*key).offset(10 * reading.PAGE).limit(1)).first()
    page = rest if last is None else rest.where(tuple_(*key) <= key_at(key, last))
    return connection.execute(page.where(record.is_(None))).all(), last
