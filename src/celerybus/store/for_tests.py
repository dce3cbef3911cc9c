"""What the pytest plugin asks of the tables."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, func, select

from celerybus.model.erased import ERASED
from celerybus.model.priorities import delivery_priority
from celerybus.store import deliveries, fan_out, keys, sql, tables
from celerybus.store.wake_ups import Lane


class RunState(NamedTuple):
    id: str
    status: str
    steps: list[tuple[str, str]]  # each one's name and status, in order


def now(connection: Connection) -> datetime:
    return connection.execute(select(sql.now())).scalar_one()


def all_events(connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
    """Oldest first. Not those that have been erased."""
    e = tables.events.c
    return connection.execute(select(tables.events).where(e.payload != ERASED).order_by(e.seq)).all()


def delayed_events(connection: Connection) -> set[int]:
    return set(connection.scalars(select(tables.outbox.c.event_seq).where(tables.outbox.c.due_at.is_not(None))))


def next_turns(connection: Connection, after: datetime) -> dict[Lane, float]:
    """For each lane with partitions that were held back at that time, the seconds until the first may go on."""
    t = tables.turns.c
    query = select(t.handler_id, t.level, func.min(t.due_at) - sql.now_in_seconds()).group_by(t.handler_id, t.level)
    rows = connection.execute(query.where(t.due_at > after.timestamp()))
    return {Lane(handler_id, level): wait for handler_id, level, wait in rows}


def deliver_again(connection: Connection, rows: Sequence[Any], handler_ids: Collection[int]) -> int:
    """Returns the number of new deliveries. One that is still unfinished is left as it is."""
    recorded = [each for each in fan_out.recorded_subscriptions(connection) if each.handler_id in handler_ids]
    return sum(
        deliveries.add_many(
            connection,
            subscription.handler_id,
            delivery_priority(row.priority, False, subscription.priority),
            {row.seq: keys.key_of(row.payload, subscription.key_field)},
        )
        for row in rows
        for subscription in fan_out.subscriptions_to(row.name, recorded)
    )


def summary_of(connection: Connection, tick_id: str) -> str | None:
    summary: str | None = connection.scalar(select(tables.ticks.c.summary).where(tables.ticks.c.id == tick_id))
    return summary


def runs_of(connection: Connection, handler_id: int) -> list[RunState]:
    r = tables.runs.c
    query = select(r.seq, r.id, r.status).where(r.handler_id == handler_id, r.step_name.is_(None))
    rows = connection.execute(query.order_by(r.seq)).all()
    return [RunState(row.id, row.status, steps_of(connection, row.seq)) for row in rows]


def steps_of(connection: Connection, run_seq: int) -> list[tuple[str, str]]:
    s = tables.steps.c
    rows = connection.execute(select(s.name, s.status).where(s.run_seq == run_seq).order_by(s.position))
    return [(row.name, row.status) for row in rows]
