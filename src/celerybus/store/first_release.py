"""Finds the runs and notifications that the first release stored.

It made each one's key from the exact text of its arguments, and of the events on its way, and stored no other.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select

from celerybus.model.causes import Cause
from celerybus.store.backends.statements import Statement
from celerybus.store.sql import one_of
from celerybus.store.tables import notifications, runs
from celerybus.store.tables._subjects import FIRST_EVENT, LINEAGE_OF_RUN

r, n = runs.c, notifications.c

_RUNS = select(r.id).where(r.handler_id == bindparam("handler"), r.defaults.is_(None))
_ANY_RUN = Statement(_RUNS.order_by(LINEAGE_OF_RUN).limit(1))
_BY_LINEAGE = _RUNS.where(one_of(LINEAGE_OF_RUN, "among"))
# With `+ 0`, SQLite goes by the key, and not through all of the workflow's runs.
_BY_KEY = select(r.id).where(r.handler_id + 0 == bindparam("handler"), one_of(r.key, "among"), r.once)

_IN_CHAIN = bindparam("first") == FIRST_EVENT
_RUNS_IN_CHAIN = _RUNS.add_columns(r.cause).where(
    _IN_CHAIN, r.id < bindparam("before"), (r.key == bindparam("wanted")) | one_of(r.arguments, "among")
)
_NOTIFICATIONS_IN_CHAIN = Statement(
    select(n.id, n.cause, n.replay_key).where(
        _IN_CHAIN,
        n.id < bindparam("before"),
        n.ordinal_key.is_(None),
        n.replay_key.is_not(None),
        n.template == bindparam("wanted"),
        n.resource_id.is_not_distinct_from(bindparam("resource")),
    )
)


def has_runs(connection: Connection, handler_id: int) -> bool:
    return _ANY_RUN.scalar(connection, handler=handler_id) is not None


def run_with(connection: Connection, handler_id: int, *, keys: list[str], lineages: list[str]) -> str | None:
    for query, among in ((_BY_KEY, keys), (_BY_LINEAGE, lineages)):
        if among and (found := connection.scalar(query, {"handler": handler_id, "among": among})):
            return str(found)
    return None


def replayed_run(
    connection: Connection, handler_id: int, cause: Cause, key: str | None, arguments: list[str]
) -> str | None:
    """One with this key or these arguments, which was started before a replay emitted the cause's events anew."""
    if len(cause.chain) < 2:
        return None
    wanted = {"handler": handler_id, "wanted": key, "among": arguments, **_earlier_in_chain(cause, "run")}
    return next((row.id for row in _replayed(cause, connection.execute(_RUNS_IN_CHAIN, wanted).all())), None)


def replayed_notifications(
    connection: Connection, cause: Cause, template: str, resource_id: str | None
) -> list[tuple[str, str]]:
    """The lineage and replay key of each that was made before a replay emitted the cause's events anew."""
    if len(cause.chain) < 2:
        return []
    wanted = {"wanted": template, "resource": resource_id, **_earlier_in_chain(cause, "ntf")}
    rows = _replayed(cause, _NOTIFICATIONS_IN_CHAIN.rows(connection, **wanted))
    return [(Cause.load(row.cause).lineage, row.replay_key) for row in rows]


def _earlier_in_chain(cause: Cause, prefix: str) -> dict[str, str]:
    return {"first": cause.chain[0][1], "before": f"{prefix}_{_time(cause.chain[-1][1])}"}


def _replayed(cause: Cause, rows: Sequence[Any]) -> list[Any]:
    """Two chains also part where one handler emits twice, but then before either has led to anything."""

    def is_replayed(row: Any) -> bool:
        chain = Cause.load(row.cause).chain
        if [name for name, _ in chain] != [name for name, _ in cause.chain]:
            return False
        anew = [ours for (_, ours), (_, theirs) in zip(cause.chain, chain, strict=True) if ours != theirs]
        return bool(anew) and _time(anew[0]) > _time(row.id)

    return list(filter(is_replayed, rows))


def _time(an_id: str) -> str:
    """An id begins with the time at which it was made."""
    return an_id.partition("_")[2]
