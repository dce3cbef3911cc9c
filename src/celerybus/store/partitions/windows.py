"""Each partition's recent calls, kept for as long as they count against its rate."""

from collections.abc import Collection, Mapping

from pydantic_core import to_json
from sqlalchemy import Connection, delete, select

from celerybus.model.rates import Rate, RateWindow
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.sql import among, now_in_seconds, taken_by
from celerybus.store.tables import partition_windows

w = partition_windows.c

_BATCH = 2000

_NOW = Statement(select(now_in_seconds()))
_LOAD = Statement(select(w.partition_id, w.recent_calls).where(among(w.partition_id, "ids")))
_SAVE = spelt(
    "INSERT INTO bus_partition_windows (partition_id, recent_calls, empty_at) "
    "SELECT CAST({item(0)} AS bigint), {item(1)}, CAST({item(2)} AS double precision) FROM {arrays(:windows)} "
    "WHERE true ON CONFLICT (partition_id) "
    "DO UPDATE SET recent_calls = excluded.recent_calls, empty_at = excluded.empty_at"
)
_EMPTY = select(partition_windows).where(w.empty_at <= now_in_seconds()).order_by(w.empty_at).limit(_BATCH)
_FORGET = Statement(delete(partition_windows).where(taken_by(_EMPTY)))


def load(connection: Connection, rate: Rate, partition_ids: Collection[int]) -> tuple[float, dict[int, RateWindow]]:
    """The time, and the windows as they are then."""
    rows = _LOAD.rows_later(connection, ids=list(partition_ids))
    now, stored = _NOW.scalar(connection), dict(rows)
    return now, {each: RateWindow(rate, stored.get(each), now) for each in partition_ids}


def save(connection: Connection, windows: Mapping[int, RateWindow]) -> None:
    if rows := [(partition_id, window.dump(), window.empty_at) for partition_id, window in windows.items()]:
        _SAVE.send(connection, windows=to_json(rows).decode())


def forget_empty(connection: Connection) -> bool:
    """A batch of them. Returns whether there may be more."""
    return _FORGET.count(connection) == _BATCH
