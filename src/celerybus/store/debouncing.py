"""Folds a key's waiting deliveries into the newest, which runs once the key has been quiet."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from celerybus.outcomes import Outcome
from celerybus.store import locks, settling
from celerybus.store.deliveries import THESE, UNCLAIMED, d
from celerybus.store.keys import in_line
from celerybus.store.sql import constant, now, one_of
from celerybus.store.statements import Statement
from celerybus.store.tables import Kind, State, deliveries

_WAITING = select(d.key, d.subject, d.priority, d.debounced_since).where(
    in_line(d, bindparam("handler")), one_of(d.key, "keys"), UNCLAIMED, d.failures == 0
)
_POSTPONE = Statement(
    update(deliveries).where(THESE).values(state=constant(State.SCHEDULED)),
    setting=("due_at", "debounced_since", "priority"),
)


def debounce(
    connection: Connection, handler_id: int, keys: Iterable[str | None], quiet: float, longest: float | None
) -> None:
    """A delivery that is running or has been tried is left alone, so an update during a run gets its own."""
    locks.lock(connection, handler_id)
    moment = connection.execute(select(now())).scalar_one()
    waiting: defaultdict[str, list[Any]] = defaultdict(list)
    for row in connection.execute(_WAITING, {"handler": handler_id, "keys": set(keys) - {None}}):
        waiting[row.key].append(row)

    alike: defaultdict[tuple[datetime, int], list[int]] = defaultdict(list)
    superseded = []
    for rows in waiting.values():
        *older, newest = sorted(row.subject for row in rows)
        alike[min(row.debounced_since or moment for row in rows), min(row.priority for row in rows)].append(newest)
        superseded += older
    for (since, priority), subjects in alike.items():
        due_at = moment + timedelta(seconds=quiet)
        if longest is not None:
            due_at = min(due_at, since + timedelta(seconds=longest))
        _POSTPONE.send(
            connection, handler=handler_id, subjects=subjects, due_at=due_at, debounced_since=since, priority=priority
        )
    settling.end_waiting(
        connection,
        Kind.SUBSCRIBER,
        handler_id,
        superseded,
        Outcome.SKIPPED,
        "debounced: a later event took its place",
    )
