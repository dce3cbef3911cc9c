"""Folds a key's waiting deliveries into the newest, which runs once the key has been quiet."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from celerybus.outcomes import Outcome
from celerybus.store import locks, settling
from celerybus.store.deliveries import UNCLAIMED, d
from celerybus.store.keys import in_line
from celerybus.store.sql import now
from celerybus.store.tables import Kind, State, deliveries

_POSTPONE = (
    update(deliveries)
    .where(d.handler_id == bindparam("handler"), d.subject == bindparam("newest"))
    .values(state=State.SCHEDULED)
)


def debounce(
    connection: Connection, handler_id: int, keys: Iterable[str | None], quiet: float, longest: float | None
) -> None:
    """A delivery that is running or has been tried is left alone, so an update during a run gets its own."""
    locks.lock(connection, handler_id)
    moment = connection.execute(select(now())).scalar_one()
    waiting: defaultdict[str, list[Any]] = defaultdict(list)
    for row in connection.execute(
        select(d.key, d.subject, d.priority, d.debounced_since).where(
            in_line(d, handler_id),
            d.key.in_({key for key in keys if key is not None}),
            UNCLAIMED,
            d.failures == 0,
        )
    ):
        waiting[row.key].append(row)

    postponed, superseded = [], []
    for rows in waiting.values():
        *older, newest = sorted(row.subject for row in rows)
        since = min(row.debounced_since or moment for row in rows)
        due_at = moment + timedelta(seconds=quiet)
        if longest is not None:
            due_at = min(due_at, since + timedelta(seconds=longest))
        priority = min(row.priority for row in rows)
        postponed.append(
            {
                "handler": handler_id,
                "newest": newest,
                "due_at": due_at,
                "debounced_since": since,
                "priority": priority,
            }
        )
        superseded += older
    if postponed:
        connection.execute(_POSTPONE, postponed)
    settling.end_waiting(
        connection,
        Kind.SUBSCRIBER,
        handler_id,
        superseded,
        Outcome.SKIPPED,
        "debounced: a later event took its place",
    )
