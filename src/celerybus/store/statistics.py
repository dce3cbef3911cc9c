"""Sums of attempts, for charts and metrics that must not read every attempt."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select, update

from celerybus.store.sql import now, upsert
from celerybus.store.tables import handlers, statistics

# A duration falls into the bucket of the first bound that it does not exceed, or into one after the last.
DURATION_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0)
ALL_TIME = 0


class Series(NamedTuple):
    handler_id: int
    level: int
    outcome: str
    bucket: int


def add(connection: Connection, sums: Mapping[Series, Sequence[float]]) -> None:
    """Each sum is of attempts, their durations and their waits."""
    moment = connection.execute(select(now())).scalar_one()
    this_minute = int(moment.timestamp() // 60)
    adding = upsert(connection, statistics)
    totals = ("attempts", "duration", "waited")
    connection.execute(
        adding.on_conflict_do_update(
            index_elements=list(statistics.primary_key),
            set_={name: statistics.c[name] + adding.excluded[name] for name in totals}
            | {"last_at": adding.excluded.last_at},
        ),
        [
            {"minute": minute, "last_at": moment, **series._asdict(), **dict(zip(totals, sums[series], strict=True))}
            for minute in (ALL_TIME, this_minute)
            for series in sorted(sums)
        ],
    )


def set_waiting_share(connection: Connection, handler_id: int, share: float | None) -> None:
    connection.execute(update(handlers).where(handlers.c.id == handler_id).values(waiting=share))
