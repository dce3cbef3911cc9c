"""First-time successes that ended together, kept many to a row. A row each would be a fifth of a delivery's cost.

A pack holds subjects of one *block*, so those that may have a subject are found by the index. Whoever reads a
subscriber's attempts reads its packs too.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import ColumnElement, Connection, Text, cast, delete, insert, select

from celerybus.store.backends.statements import spelt
from celerybus.store.sql import among
from celerybus.store.tables import attempts, packs

BLOCK = 128
FEWEST = 16  # in a pack

p = packs.c


class Unpacked(NamedTuple):
    """Like a row of the attempts."""

    handler_id: int
    subject: int
    finished_at: datetime
    duration: float
    number: int = 1
    outcome: str = "done"
    detail: None = None
    traceback: None = None


_ADD = spelt(
    "INSERT INTO bus_packs (handler_id, block, finished_at, microseconds) "
    "SELECT :handler, CAST(key AS bigint), {now}, value FROM {entries(:packs)}"
)


def add(connection: Connection, handler_id: int, by_block: Mapping[int, Mapping[int, int]]) -> None:
    """For each block, the microseconds that each subject took."""
    _ADD.send(connection, handler=handler_id, packs=to_json(by_block).decode())


def unpack(rows: Iterable[Any]) -> Iterator[Unpacked]:
    for row in rows:
        for subject, microseconds in from_json(row.microseconds).items():
            yield Unpacked(row.handler_id, int(subject), row.finished_at, microseconds / 1e6)


def _around(handler_ids: Collection[int], subjects: Collection[int]) -> ColumnElement[bool]:
    return among(p.handler_id, handler_ids) & among(p.block, {subject // BLOCK for subject in subjects})


def of(
    connection: Connection, handler_ids: Collection[int], subjects: Collection[int], *where: ColumnElement[bool]
) -> list[Unpacked]:
    wanted = set(subjects)
    rows = connection.execute(select(packs).where(_around(handler_ids, wanted), *where))
    return [each for each in unpack(rows) if each.subject in wanted]


def highest_subjects(connection: Connection, handler_id: int, lowest: int, before: int, limit: int) -> list[int]:
    """At least the `limit` highest in the range, in no order."""
    in_range = select(p.block).where(p.handler_id == handler_id, p.block.between(lowest // BLOCK, before // BLOCK))
    found: list[int] = []
    for block in connection.scalars(in_range.distinct().order_by(p.block.desc()).limit(limit // FEWEST + 2)).all():
        subjects = range(max(block * BLOCK, lowest), min((block + 1) * BLOCK, before))
        found += {each.subject for each in of(connection, [handler_id], subjects)}
        if len(found) >= limit:
            break
    return found


def lack(handler_id: int, subject: ColumnElement[int]) -> ColumnElement[bool]:
    """None of the handler's packs has the subject."""
    has_it = p.microseconds.contains('"' + cast(subject, Text) + '":')
    found = select(p.block).where(p.handler_id == handler_id, p.block == subject // BLOCK, has_it)
    return found.limit(1).scalar_subquery().is_(None)


def forget(connection: Connection, handler_ids: Collection[int], subjects: Collection[int]) -> None:
    """What shared a pack with them, and stays, becomes rows of the attempts."""
    gone = set(subjects)
    rows = connection.execute(delete(packs).where(_around(handler_ids, gone)).returning(packs))
    if staying := [each._asdict() for each in unpack(rows) if each.subject not in gone]:
        connection.execute(insert(attempts), staying)
