"""Reading a table of subjects newest first, a bounded piece at a time."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import BigInteger, ColumnElement, Connection, Row, Select, Table, func, literal, select, tuple_

from celerybus.store.backends.registry import backend_of

AnyRow: TypeAlias = Row[*tuple[Any, ...]]
Condition: TypeAlias = ColumnElement[bool]

END = 2**63 - 1

# A filter that no index serves is tried on this many rows. The page may then be short, and says where to go on.
SCAN = 2000

# Rows get their `seq` and their time in one statement, so the two orders differ by no more than this.
_DISORDER = timedelta(seconds=10)


class Window(NamedTuple):
    limit: int
    before: int = END
    since: datetime | None = None


class Index(NamedTuple):
    """The rows with one value in an index on (column, seq)."""

    column: ColumnElement[Any]
    value: object
    partial: Sequence[Condition] = ()


class Found(NamedTuple):
    rows: Sequence[AnyRow]
    next: int | None


def last_seq(connection: Connection, table: Table) -> int:
    return connection.scalar(select(func.max(table.c.seq))) or 0


def seq_at(connection: Connection, table: Table, moment: datetime) -> int:
    """Where the rows made at this moment begin. No index covers time, so this halves the range of `seq`."""
    low, high = 0, last_seq(connection, table) + 1
    while low < high:
        middle = (low + high) // 2
        probe = select(table.c.seq, table.c.created_at).where(table.c.seq >= middle).order_by(table.c.seq).limit(1)
        row = connection.execute(probe).first()
        if row is not None and row.created_at < moment:
            low = row.seq + 1
        else:
            high = middle
    return low


def lowest_since(connection: Connection, table: Table, since: datetime | None) -> int:
    """No row made since then has a lower `seq`."""
    return 0 if since is None else seq_at(connection, table, since - _DISORDER)


def walk(connection: Connection, seq: ColumnElement[int], index: Index | None, lowest: int, before: int) -> Select[int]:
    """The `seq`s from `before` down to `lowest`, along an index."""
    low, high = literal(lowest, BigInteger), literal(before, BigInteger)
    if index is None:
        return select(seq).where(seq >= low, seq < high).order_by(seq.desc())
    column, value, partial = index
    if backend_of(connection).spelling.walks_index_on_equality:
        return select(seq).where(column == value, seq >= low, seq < high, *partial).order_by(seq.desc())
    # As a range, the condition leaves the planner no other index.
    pair, given = tuple_(column, seq), literal(value, column.type)
    bounds = (pair >= tuple_(given, low), pair < tuple_(given, high), column >= value, column <= value)
    return select(seq).where(*bounds, *partial).order_by(column.desc(), seq.desc())


def newest(
    connection: Connection, table: Table, window: Window, index: Index | None, filters: Sequence[Condition] = ()
) -> Found:
    seq = table.c.seq
    lowest, stopped = lowest_since(connection, table, window.since), None
    if filters:
        stopped = connection.scalar(walk(connection, seq, index, lowest, window.before).offset(SCAN).limit(1))
    query = walk(connection, seq, index, stopped or lowest, window.before).with_only_columns(table).where(*filters)
    if window.since is not None:
        query = query.where(table.c.created_at >= window.since)
    rows = connection.execute(query.limit(window.limit + 1)).all()
    return Found(rows[: window.limit], rows[window.limit - 1].seq if len(rows) > window.limit else stopped)
