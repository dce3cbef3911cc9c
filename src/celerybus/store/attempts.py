"""The record of how each attempt ended.

First-time successes that ended together are stored many to a row, as a *pack*, because a row each would be a fifth of
a delivery's cost. Only this module knows that. A pack has subjects of one *block*, so an index finds those that may
have a given subject.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Table,
    Text,
    cast,
    delete,
    insert,
    literal,
    select,
    true,
    update,
)

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.sql import among, now
from celerybus.store.tables import attempts, packs

_BLOCK = 128
_FEWEST = 16  # in a pack
_OLDEST_FIRST = attrgetter("finished_at")

a, p = attempts.c, packs.c


class Unpacked(NamedTuple):
    """Like a row of `bus_attempts`."""

    handler_id: int
    subject: int
    finished_at: datetime
    duration: float
    number: int = 1
    outcome: str = "done"
    detail: None = None
    traceback: None = None


# Writing

_INSERT = insert(attempts).values(finished_at=now())
_ADD = Statement(_INSERT, setting=("handler_id", "subject", "number", "duration", "outcome", "detail", "traceback"))
_ADD_SUCCESSES = spelt(
    "INSERT INTO bus_attempts (handler_id, number, outcome, subject, duration, finished_at) "
    "SELECT :handler, 1, 'done', CAST(key AS bigint), CAST(value AS double precision) / 1e6, {now} "
    "FROM {entries(:microseconds)}"
)
_ADD_PACKS = spelt(
    "INSERT INTO bus_packs (handler_id, block, finished_at, microseconds) "
    "SELECT :handler, CAST(key AS bigint), {now}, value FROM {entries(:packs)}"
)


def add(connection: Connection, handler_id: int, ending: Any) -> None:
    _ADD.send(
        connection,
        handler_id=handler_id,
        subject=ending.subject,
        number=ending.number,
        duration=ending.duration,
        outcome=ending.outcome.value,
        detail=ending.detail,
        traceback=ending.traceback,
    )


def add_unrun(connection: Connection, handler_id: int, numbers: Mapping[int, int], outcome: Outcome, why: str) -> None:
    """For subjects that end without being run, each with the number of attempts that it has had."""
    common = {"handler_id": handler_id, "duration": 0.0, "outcome": outcome, "detail": why}
    connection.execute(_INSERT, [{**common, "subject": each, "number": number} for each, number in numbers.items()])


def add_first_successes(connection: Connection, handler_id: int, successes: Sequence[Any]) -> None:
    """A subscriber's."""
    if len(successes) == 1:
        add(connection, handler_id, successes[0])
        return
    by_block: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for success in successes:
        by_block[success.subject // _BLOCK][success.subject] = int(success.duration * 1e6)
    if packed := {block: each for block, each in by_block.items() if len(each) >= _FEWEST}:
        _ADD_PACKS.send(connection, handler=handler_id, packs=to_json(packed).decode())
    if single := {subject: took for block in by_block.keys() - packed for subject, took in by_block[block].items()}:
        _ADD_SUCCESSES.send(connection, handler=handler_id, microseconds=to_json(single).decode())


def hand_over(connection: Connection, former: int, into: int) -> None:
    for table in (attempts, packs):
        connection.execute(update(table).where(table.c.handler_id == former).values(handler_id=into))


def forget(connection: Connection, handler_ids: Collection[int], subjects: Collection[int]) -> None:
    gone = set(subjects)
    connection.execute(delete(attempts).where(among(a.handler_id, handler_ids), among(a.subject, subjects)))
    rows = connection.execute(delete(packs).where(_around(handler_ids, gone)).returning(packs))
    if staying := [each._asdict() for each in _unpack(rows) if each.subject not in gone]:  # they shared a pack
        connection.execute(insert(attempts), staying)


# Reading


def everything(connection: Connection, handler_ids: Collection[int] | None = None) -> list[Any]:
    """Of these handlers, or of all, oldest first. It reads the whole history, so it is for tests and audits."""

    def rows(table: Table) -> Sequence[Any]:
        which = true() if handler_ids is None else among(table.c.handler_id, handler_ids)
        return connection.execute(select(table).where(which)).all()

    return sorted([*rows(attempts), *_unpack(rows(packs))], key=_OLDEST_FIRST)


def endings(connection: Connection, handler_ids: Collection[int], subjects: Collection[int]) -> Sequence[Any]:
    """Those that were a delivery's last, oldest first: a replayed event has ended more than once."""
    query = select(attempts).where(
        among(a.handler_id, handler_ids), among(a.subject, subjects), a.outcome.in_(sorted(FINAL))
    )
    return sorted([*connection.execute(query), *_packed(connection, handler_ids, subjects)], key=_OLDEST_FIRST)


def latest(connection: Connection, handler_id: int, subject: int, limit: int) -> Sequence[Any]:
    """Oldest first."""
    query = select(attempts).where(a.handler_id == handler_id, a.subject == subject)
    rows = connection.execute(query.order_by(a.finished_at.desc(), a.number.desc()).limit(limit)).all()
    return sorted([*rows[::-1], *_packed(connection, [handler_id], [subject])], key=_OLDEST_FIRST)[-limit:]


def recent_subjects(
    connection: Connection, handler_ids: Collection[int], seqs: Sequence[int], seconds: float
) -> set[int]:
    """Those of these ascending subjects, and maybe of others between them, with an attempt in the last `seconds`."""
    in_range = among(a.handler_id, handler_ids) & a.subject.between(seqs[0], seqs[-1])
    found = set(connection.scalars(select(a.subject).where(in_range, a.finished_at >= now(-seconds))))
    return found | {each.subject for each in _packed(connection, handler_ids, seqs, p.finished_at >= now(-seconds))}


def successes_by_subject(connection: Connection, handler_id: int) -> dict[int, bool]:
    """For each subject that the handler has attempted, whether it has succeeded."""
    tried = select(a.subject).where(a.handler_id == handler_id)
    found = dict.fromkeys(connection.scalars(tried), False)
    found |= dict.fromkeys(connection.scalars(tried.where(a.outcome == Outcome.DONE)), True)
    packed = connection.execute(select(packs).where(p.handler_id == handler_id))
    return found | {each.subject: True for each in _unpack(packed)}


def highest_subjects(
    connection: Connection, handler_id: int, outcome: str | None, lowest: int, before: int, limit: int, scan: int
) -> tuple[Sequence[int], int | None]:
    """Also returns the subject at which the search for an outcome gave up, if it did after `scan` attempts."""
    query = (
        select(a.subject)
        .where(a.handler_id == handler_id, a.subject < literal(before, BigInteger))
        .order_by(a.subject.desc())
    )
    stopped = None
    if outcome is not None:
        stopped = connection.scalar(query.where(a.subject >= lowest).offset(scan).limit(1))
        query = query.where(a.outcome == outcome)
    query = query.where(a.subject >= (stopped or lowest))  # given two lower bounds, SQLite uses only the first
    found = set(connection.scalars(query.distinct().limit(limit)))
    if outcome in (None, Outcome.DONE):
        found.update(_highest_packed(connection, handler_id, stopped or lowest, before, limit))
    return sorted(found, reverse=True)[:limit], stopped if len(found) < limit else None


def unhandled(handler_id: int, subject: ColumnElement[int]) -> ColumnElement[bool]:
    """A condition: the handler has neither done nor skipped the subject."""

    def finds_none(query: Select[Any]) -> ColumnElement[bool]:
        return query.limit(1).scalar_subquery().is_(None)

    ended = a.outcome.in_([Outcome.DONE.value, Outcome.SKIPPED.value])
    has_it = p.microseconds.contains('"' + cast(subject, Text) + '":')
    in_rows = select(a.subject).where(a.handler_id == handler_id, a.subject == subject, ended)
    in_packs = select(p.block).where(p.handler_id == handler_id, p.block == subject // _BLOCK, has_it)
    return finds_none(in_rows) & finds_none(in_packs)


# Packs


def _unpack(rows: Iterable[Any]) -> Iterator[Unpacked]:
    for row in rows:
        for subject, microseconds in from_json(row.microseconds).items():
            yield Unpacked(row.handler_id, int(subject), row.finished_at, microseconds / 1e6)


def _around(handler_ids: Collection[int], subjects: Collection[int]) -> ColumnElement[bool]:
    return among(p.handler_id, handler_ids) & among(p.block, {subject // _BLOCK for subject in subjects})


def _packed(
    connection: Connection, handler_ids: Collection[int], subjects: Collection[int], *where: ColumnElement[bool]
) -> list[Unpacked]:
    wanted = set(subjects)
    rows = connection.execute(select(packs).where(_around(handler_ids, wanted), *where))
    return [each for each in _unpack(rows) if each.subject in wanted]


def _highest_packed(connection: Connection, handler_id: int, lowest: int, before: int, limit: int) -> list[int]:
    """At least the `limit` highest subjects in the range, in no order."""
    in_range = select(p.block).where(p.handler_id == handler_id, p.block.between(lowest // _BLOCK, before // _BLOCK))
    found: list[int] = []
    for block in connection.scalars(in_range.distinct().order_by(p.block.desc()).limit(limit // _FEWEST + 2)).all():
        subjects = range(max(block * _BLOCK, lowest), min((block + 1) * _BLOCK, before))
        found += {each.subject for each in _packed(connection, [handler_id], subjects)}
        if len(found) >= limit:
            break
    return found
