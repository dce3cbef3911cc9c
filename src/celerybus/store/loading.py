"""Reads the events of claimed deliveries, and splits a claim so that what it loads fits in `CLAIM_BYTES`."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, bindparam, func, literal_column, select

from celerybus.store.backends.statements import Statement
from celerybus.store.sql import among, bytes_of
from celerybus.store.tables import Kind, events, notifications, runs, steps

CLAIM_BYTES = 32 * 2**20

# Even the largest claim fits in CLAIM_BYTES if its rows are no larger than this, so such rows are not measured.
_SMALL = literal_column("8192", Integer)
_FEW_EVENTS = 24  # this many fit in CLAIM_BYTES even if each is as large as an event may be

e, n, r = events.c, notifications.c, runs.c


def _size(column: Any) -> ColumnElement[int]:
    return func.coalesce(bytes_of(column), literal_column("0"))


_IN_RANGE = e.seq.between(bindparam("first"), bindparam("last"))
_OF_EVENT = _size(e.payload) + _size(e.metadata)
_OF_STEPS = select(func.sum(_size(steps.c.result))).where(steps.c.run_seq == r.seq).scalar_subquery()
_OF_RUN = _size(r.arguments) + func.coalesce(_OF_STEPS, literal_column("0"))


def _large(seq: Any, size: Any, where: ColumnElement[bool] | None = None) -> Statement:
    return Statement(select(seq, size).where(among(seq, "seqs") if where is None else where, size > _SMALL))


_LARGE_IN_RANGE = _large(e.seq, _OF_EVENT, _IN_RANGE)
_LARGE = {
    Kind.SUBSCRIBER: _large(e.seq, _OF_EVENT),
    Kind.CHANNEL: _large(n.seq, _size(n.data) + _size(n.sealed)),
    Kind.WORKFLOW: _large(r.seq, _OF_RUN),
}


def _dense_range(seqs: list[int]) -> dict[str, int] | None:
    """The range of the `seqs`, if they are so close that reading all of it is quicker than looking each one up."""
    first, last = min(seqs), max(seqs)
    return {"first": first, "last": last} if last - first < len(seqs) * 1.25 else None


def _sizes(connection: Connection, kind: Kind, seqs: list[int]) -> dict[int, int]:
    if kind not in _LARGE or len(seqs) <= (_FEW_EVENTS if kind is Kind.SUBSCRIBER else 1):
        return {}
    if kind is Kind.SUBSCRIBER and (dense := _dense_range(seqs)):
        return dict(_LARGE_IN_RANGE.rows(connection, **dense))
    return dict(_LARGE[kind].rows(connection, seqs=seqs))


def portions(connection: Connection, kind: Kind, seqs: list[int]) -> Iterator[tuple[list[int], int]]:
    """The subjects in their order, in as few lists as fit in the bound, each with about how many bytes it has."""
    start = total = 0
    if sizes := _sizes(connection, kind, seqs):
        for index, seq in enumerate(seqs):
            size = sizes.get(seq, 0)
            if total and total + size > CLAIM_BYTES:
                yield seqs[start:index], total
                start, total = index, 0
            total += size
    yield seqs[start:], total


_STORED = select(
    e.seq,
    e.id,
    e.name,
    e.payload,
    e.priority,
    e.created_at,
    e.metadata,
    e.correlation_id,
    e.causation_id,
    e.cause,
    e.unset,
)
_LOAD = Statement(_STORED.where(among(e.seq, "seqs")))
_LOAD_RANGE = Statement(_STORED.where(_IN_RANGE))
_LOAD_SMALL_IN_RANGE = Statement(_STORED.where(_IN_RANGE, _OF_EVENT <= _SMALL))
_PAYLOADS = Statement(select(e.seq, e.payload).where(among(e.seq, "seqs")))


def load_events(connection: Connection, seqs: list[int]) -> Sequence[Any]:
    """The result may include small events that lie between those that were asked for."""
    dense = _dense_range(seqs)
    if dense is None:
        return _LOAD.rows_later(connection, seqs=seqs)
    if dense["last"] - dense["first"] < len(seqs):  # no others lie between them
        return _LOAD_RANGE.rows_later(connection, **dense)
    small = _LOAD_SMALL_IN_RANGE.rows(connection, **dense)
    large = {*seqs} - {row[0] for row in small}
    return [*small, *_LOAD.rows(connection, seqs=list(large))] if large else small


def payloads_of(connection: Connection, seqs: list[int]) -> Iterator[tuple[int, str]]:
    """Each event's seq and payload. Only a portion is in memory at a time."""
    for portion, _ in portions(connection, Kind.SUBSCRIBER, seqs):
        yield from _PAYLOADS.rows(connection, seqs=portion)
