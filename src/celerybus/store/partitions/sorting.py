"""Puts due deliveries behind their partitions' turns."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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
_INTO = "INSERT INTO bus_deliveries (subject, priority, partition_id, turn_id, key, handler_id, state, due_at) "
_ADD_WITHOUT_KEYS = spelt(
    _INTO + "SELECT {number(0)}, {number(1)}, {number(2)}, {number(3)}, NULL, :handler, 'partitioned', {now} "
    "FROM {number_rows(:rows)}"
)
# It makes new deliveries, and changes those that exist, each found by its primary key.
_PLACE = spelt(
    _INTO + "SELECT CAST({item(0)} AS bigint), CAST({item(1)} AS int), CAST({item(2)} AS bigint), "
    "CAST({item(3)} AS bigint), {item(4)}, :handler, 'partitioned', {now} FROM {arrays(:rows)} WHERE true "
    "ON CONFLICT (handler_id, subject) DO UPDATE SET state = 'partitioned', partition_id = excluded.partition_id, "
    "turn_id = excluded.turn_id, unspent_at = NULL "
    "WHERE bus_deliveries.claim IS NULL AND bus_deliveries.state IN ('ready', 'partitioned')"
)


Placed = tuple[int, int, int, int]  # a delivery's subject, priority, partition and turn


def add(
    connection: Connection, handler_id: int, flow: Flow, priorities: Mapping[int, int], keys: Mapping[int, str | None]
) -> None:
    """Make new deliveries, given by subject, that are sorted already. It takes the handler's lock as late as it can."""
    assert flow.partitioning is not None
    found = partitions_of(connection, handler_id, flow.partitioning, list(priorities))
    placed = _placed(flow, sorted(priorities.items()), found)
    if keys:
        _PLACE.send(
            connection, handler=handler_id, rows=to_json([(*each, keys.get(each[0])) for each in placed]).decode()
        )
    else:
        _ADD_WITHOUT_KEYS.send(connection, handler=handler_id, rows=to_json(placed).decode())
    _join(connection, handler_id, flow, placed)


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
    placed = _placed(flow, [(row.subject, row.priority) for row in rows], found)
    _PLACE.send(connection, handler=handler_id, rows=to_json(placed).decode())
    _join(connection, handler_id, flow, placed)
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
    ids = {value: labels.partition_id(handler_id, value) for value in set(values.values())}
    return {subject: ids[value] for subject, value in values.items()}


def _placed(flow: Flow, priorities: Iterable[tuple[int, int]], found: Mapping[int, int]) -> list[Placed]:
    scheme = labels.scheme_of(flow)
    return [
        (subject, priority, found[subject], labels.turn_id(found[subject], scheme, priority))
        for subject, priority in priorities
    ]


def _join(connection: Connection, handler_id: int, flow: Flow, placed: Sequence[Placed]) -> None:
    levels = {priority: int(level_of(priority)) for priority in {each[1] for each in placed}}
    joining = Counter([(turn_id, levels[priority], partition_id) for _, priority, partition_id, turn_id in placed])
    locks.lock(connection, handler_id)
    new, full = [(*turn, number) for turn, number in joining.items()], flow.batch_size if flow.batch_wait else None
    turns.join(connection, handler_id, labels.scheme_of(flow), new, full)
