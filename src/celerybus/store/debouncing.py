"""Folds a key's waiting deliveries into the newest, which runs once the key has been quiet."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from celerybus.model.outcomes import Outcome
from celerybus.model.priorities import level_of
from celerybus.store import locks, settling
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import THESE, UNCLAIMED, d
from celerybus.store.keys import in_line
from celerybus.store.sql import now, one_of
from celerybus.store.tables import Kind, State, deliveries
from celerybus.store.wake_ups import Lane

_WAITING = select(d.key, d.subject, d.priority, d.debounced_since).where(
    in_line(d, bindparam("handler")), one_of(d.key, "keys"), UNCLAIMED, d.failures == 0
)
_POSTPONE = Statement(
    update(deliveries).where(THESE),
    setting=("state", "due_at", "debounced_since", "priority"),
)


def debounce(
    connection: Connection, handler_id: int, keys: Iterable[str | None], quiet: float, longest: float | None
) -> set[Lane]:
    """A delivery that is running or has been tried is left alone, so an update during a run gets its own.

    Returns the lanes of those that have waited as long as they may.
    """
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
    due = set()
    for (since, priority), subjects in alike.items():
        due_at = moment + timedelta(seconds=quiet)
        if longest is not None:
            due_at = min(due_at, since + timedelta(seconds=longest))
        # What is due must stay claimable, or each further event would put it off again.
        state = State.SCHEDULED if due_at > moment else State.READY
        if state is State.READY:
            due.add(Lane(handler_id, level_of(priority)))
        waits = {"state": state.value, "due_at": due_at, "debounced_since": since, "priority": priority}
        _POSTPONE.send(connection, handler=handler_id, subjects=subjects, **waits)
    settling.end_waiting(
        connection,
        Kind.SUBSCRIBER,
        handler_id,
        superseded,
        Outcome.SKIPPED,
        "debounced: a later event took its place",
    )
    return due
