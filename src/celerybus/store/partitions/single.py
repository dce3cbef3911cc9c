"""A delivery that its caller runs here and now. It waits for no turn, but keeps to its partition's limits."""

from typing import NamedTuple

from sqlalchemy import Connection, select

from celerybus.model.flow import Flow
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import PAUSED, THESE, UNCLAIMED, d
from celerybus.store.partitions import rounds, sorting, windows
from celerybus.store.sql import constant
from celerybus.store.tables import State

_IS_DUE = d.state.concat(constant("")).in_([constant(State.READY), constant(State.PARTITIONED)])
_FREE = Statement(
    select(d.state, d.turn_id).where(THESE, _IS_DUE, UNCLAIMED, ~PAUSED).with_for_update(skip_locked=True)
)


class Admitted(NamedTuple):
    id: int  # of the partition
    spent_at: float | None
    turns_left: list[int]  # the one that it was waiting for, if any


def admit(connection: Connection, handler_id: int, flow: Flow, subject: int) -> Admitted | None:
    """None if it may not start now. Otherwise it is locked, and counted against the rate."""
    partitioning, spent_at = flow.partitioning, None
    assert partitioning is not None
    if not (rows := _FREE.rows(connection, handler=handler_id, subjects=[subject])):
        return None
    partition = sorting.partitions_of(connection, handler_id, partitioning, [subject])[subject]
    if partitioning.concurrency and rounds.running(connection, handler_id)[partition] >= partitioning.concurrency:
        return None
    if partitioning.rate:
        spent_at, found = windows.load(connection, partitioning.rate, [partition])
        if not found[partition].room:
            return None
        found[partition].spend(1)
        windows.save(connection, found)
    return Admitted(partition, spent_at, [row.turn_id for row in rows if row.state == State.PARTITIONED])
