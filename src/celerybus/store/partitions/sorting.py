"""Puts due deliveries behind their partitions' turns."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, Integer, bindparam, select

from celerybus.model.flow import Flow, Partitioning
from celerybus.model.priorities import LEVELS, level_of
from celerybus.store import locks
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.deliveries import QUEUE_ORDER, READY, UNCLAIMED, d
from celerybus.store.partitions import labels, turns, windows
from celerybus.store.tables import Kind

TO_SORT = (d.subject, d.priority, d.partition_id, d.turn_id, d.unspent_at)

_UNSORTED = Statement(
    select(*TO_SORT)
    .where(d.handler_id == bindparam("handler"), READY, UNCLAIMED)
    .order_by(*QUEUE_ORDER)
    .limit(bindparam("size", type_=Integer))
    .with_for_update(skip_locked=True)
)
# It makes new deliveries, and changes those that exist, each found by its primary key.
_PLACE = spelt(
    "INSERT INTO bus_deliveries (subject, priority, key, partition_id, turn_id, handler_id, state, due_at) "
    "SELECT CAST({item(0)} AS bigint), CAST({item(1)} AS int), {item(2)}, CAST({item(3)} AS bigint), "
    "CAST({item(4)} AS bigint), :handler, 'partitioned', {now} FROM {arrays(:rows)} WHERE true "
    "ON CONFLICT (handler_id, subject) DO UPDATE SET state = 'partitioned', partition_id = excluded.partition_id, "
    "turn_id = excluded.turn_id, unspent_at = NULL "
    "WHERE bus_deliveries.claim IS NULL AND bus_deliveries.state IN ('ready', 'partitioned')"
)


class New(NamedTuple):
    subject: int
    priority: int
    key: str | None


def add(connection: Connection, handler_id: int, flow: Flow, new: Sequence[New]) -> None:
    """Make deliveries that are sorted already. It takes the handler's lock, as late as it can."""
    assert flow.partitioning is not None
    found = partitions_of(connection, handler_id, flow.partitioning, [each.subject for each in new])
    _place(connection, handler_id, flow, new, found)


def unsorted(connection: Connection, handler_id: int, size: int) -> Sequence[Any]:
    """The first of the handler's ready deliveries, locked. They come with the next round trip."""
    return _UNSORTED.rows_later(connection, handler=handler_id, size=size)


def sort(connection: Connection, handler_id: int, flow: Flow, rows: Sequence[Any]) -> None:
    """The rows have the columns `TO_SORT`. They and the handler must be locked."""
    assert flow.partitioning is not None
    scheme = labels.scheme_of(flow)
    found = {
        row.subject: row.partition_id
        for row in rows
        if row.partition_id is not None and row.turn_id == labels.turn_id(row.partition_id, scheme, row.priority)
    }
    unknown = [row.subject for row in rows if row.subject not in found]
    found |= partitions_of(connection, handler_id, flow.partitioning, unknown)
    _place(connection, handler_id, flow, [New(row.subject, row.priority, None) for row in rows], found)
    if flow.partitioning.rate and (unspent := [row for row in rows if row.unspent_at is not None]):
        _, refunded = windows.load(connection, flow.partitioning.rate, {row.partition_id for row in unspent})
        for row in unspent:
            refunded[row.partition_id].refund(row.unspent_at)
        windows.save(connection, refunded)
        turns.reopen(connection, [labels.turn_id(each, scheme, level) for each in refunded for level in LEVELS])


def partitions_of(
    connection: Connection, handler_id: int, partitioning: Partitioning, subjects: list[int]
) -> dict[int, int]:
    values = labels.values_of(connection, Kind(partitioning.kind), dict(partitioning.fields), subjects)
    id_of = cache(partial(labels.partition_id, handler_id))
    return {subject: id_of(value) for subject, value in values.items()}


def _place(connection: Connection, handler_id: int, flow: Flow, new: Sequence[New], found: dict[int, int]) -> None:
    scheme = labels.scheme_of(flow)
    alike = Counter((found[subject], priority) for subject, priority, _ in new)
    turn_of = {each: labels.turn_id(each[0], scheme, each[1]) for each in alike}
    rows = [(*each, found[each.subject], turn_of[found[each.subject], each.priority]) for each in new]
    _PLACE.send(connection, handler=handler_id, rows=to_json(rows).decode())

    joining: Counter[tuple[int, int, int]] = Counter()
    for (partition_id, priority), number in alike.items():
        joining[turn_of[partition_id, priority], int(level_of(priority)), partition_id] += number
    locks.lock(connection, handler_id)
    full = flow.batch_size if flow.batch_wait else None
    turns.join(connection, handler_id, scheme, [turns.Turn(*each, number) for each, number in joining.items()], full)
