"""The pieces of SQL that databases spell differently, so that each statement is written once."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Float, Table, bindparam

_PIECE = re.compile(r"\{(\w+)(?:\(([^{}]*)\))?\}")


@dataclass
class Clock:
    """Time is the database's. A test can move it on for this process by `offset` seconds."""

    offset: float = 0.0


clock = Clock()

CLOCK_OFFSET = bindparam("clock_offset", type_=Float, callable_=lambda: clock.offset)


@dataclass(frozen=True)
class Spelling:
    """Each text is a template for `str.format`."""

    upsert: Callable[[Table], Any]  # makes an INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`
    numbers: Callable[[Any], str]  # turns a list of integers into the one parameter that `among` takes
    keeps_time_as_seconds: bool  # since 1970, for want of a column type
    walks_index_on_equality: bool  # given `column = value ORDER BY seq`, the planner surely uses the column's index

    time_in: str  # the time {0} seconds from now
    seconds_between: str  # from the time {0} to the time {1}
    to_seconds: str  # the time {0} as seconds since 1970, without losing a microsecond
    from_seconds: str
    bytes_of: str  # the size of the text {0}

    among: str  # {0} is one of the `numbers` {1}
    one_of: str  # {0} is one of the texts in the JSON array {1}
    address: str  # the quickest way to find a row again within one statement
    at_addresses: str  # the row's address is one of those that the subquery {0} gives
    deliveries_for_each: str  # the subquery {1} gives the delivery's address for a `one.value` among the `numbers` {0}
    deliveries_of: str  # the row is the delivery of the handler {0} for one of the `numbers` {1}

    entries: str  # the JSON object {0} as a table with the columns `key` and `value`
    texts: str  # the JSON array of texts {0} as a table with the column `value`
    arrays: str  # the same for a JSON array of arrays,
    item: str  # and the item at index {0} of such a `value`
    number_rows: str  # the same, and several times as quick, for arrays that have only integers and are of one length,
    number: str  # and the integer at index {0} of such a row
    handlers_by_subjects: str  # each `handler.value` in the JSON array :handlers with each `subject.value` in :subjects

    # Both are NULL where there is one writer, whose rows commit in the order of their numbers.
    transaction_id: str  # of the outermost transaction, whatever savepoints it has open
    snapshot: str  # which transactions have not committed yet, as "own id:lowest open:next:open,open"

    lineage_in_cause: str  # parts of the JSON in the column `cause`, spelt exactly as their indexes are
    first_event_in_cause: str

    def fill(self, sql: str) -> str:
        """Replace each `{field}` or `{field(argument)}`, innermost first. `{now}` is the current time."""
        sql = sql.replace("{now}", "(SELECT {time_in(:clock_offset)})")  # a subquery is not worked out for each row
        while _PIECE.search(sql):
            sql = _PIECE.sub(lambda piece: getattr(self, piece[1]).format(piece[2]), sql)
        return sql
