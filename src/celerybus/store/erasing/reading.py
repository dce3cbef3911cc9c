"""Reading whole tables, and chosen records, a bounded piece at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, takewhile
from operator import add
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection, Table, func, literal, or_, select, true, tuple_

from celerybus.store.sql import bytes_of

T = TypeVar("T")

BATCH = 500  # records that are changed in one transaction
PAGE = 2000  # rows that are read in one
_BYTES_IN_A_PAGE = 4_000_000


class Transactions(Protocol):
    """Runs each piece of an erasure: in a transaction of its own, or all in the caller's."""

    def read(self, work: Callable[[Connection], T], /) -> T: ...
    def write(self, work: Callable[[Connection], T], /) -> T: ...


def batches(items: Collection[T]) -> Iterator[list[T]]:
    everything = list(items)
    return (everything[start : start + BATCH] for start in range(0, len(everything), BATCH))


def rows(
    transactions: Transactions, table: Table, key: Sequence[str], texts: Sequence[str], where: Any = None, *more: str
) -> Iterator[Any]:
    """Each row that has any of the texts, with those first, then its key, then `more`. No transaction stays open."""
    after = None
    while True:
        page, after = transactions.read(partial(_page, table, key, texts, more, where, after))
        yield from page
        if after is None:
            return


def key_at(columns: Sequence[Any], values: Sequence[Any]) -> Any:
    return tuple_(*(literal(value, column.type) for value, column in zip(values, columns, strict=True)))


def _page(
    table: Table,
    key: Sequence[str],
    texts: Sequence[str],
    more: Sequence[str],
    where: Any,
    after: Sequence[Any] | None,
    connection: Connection,
) -> tuple[Sequence[Any], Sequence[Any] | None]:
    """Also returns the key to go on after."""
    order = [table.c[name] for name in key]
    size = reduce(add, (func.coalesce(bytes_of(table.c[name]), 0) for name in texts))
    rest = [true() if where is None else where, true() if after is None else tuple_(*order) > key_at(order, after)]
    sizes = connection.execute(select(size, *order).where(*rest).order_by(*order).limit(PAGE)).all()
    if not sizes:
        return (), None
    fitting = len(list(takewhile(lambda total: total <= _BYTES_IN_A_PAGE, accumulate(row[0] for row in sizes)))) or 1
    last = sizes[fitting - 1][1:]
    query = select(*(table.c[name] for name in dict.fromkeys([*texts, *key, *more]))).where(
        *rest, tuple_(*order) <= key_at(order, last), or_(*(table.c[name].is_not(None) for name in texts))
    )
    return connection.execute(query).all(), None if fitting == len(sizes) < PAGE else last
