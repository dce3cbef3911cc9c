"""One delivery at a time for each key, in order.

A claim takes ready rows as usual, then parks those that are not first in line. Each is parked once and unblocked
once, so neither many keys nor one long line makes claims scan. A failed delivery gives up its place.

Claims hold the handler's lock exclusively and everything that unblocks holds it shared, so no row is parked
behind one that is just finishing.
"""

from collections.abc import Collection, Sequence

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Connection, Select, bindparam, select, text, update

from celerybus.store.deliveries import RELEASED, UNCLAIMED, d
from celerybus.store.sql import among, constant
from celerybus.store.tables import State, deliveries

HOLDS_ITS_PLACE = d.state != constant(State.FAILED)

_MINE = d.handler_id == bindparam("handler")
_other = deliveries.alias("other")
_SAME_LINE = (
    (_other.c.handler_id == d.handler_id) & (_other.c.key == d.key) & (_other.c.state != constant(State.FAILED))
)


def _previous(column: ColumnElement[int]) -> Select[int]:
    return select(column).where(_SAME_LINE, _other.c.subject < d.subject).order_by(_other.c.subject.desc()).limit(1)


# A later delivery may be running, if this one's emit committed late or a person has retried it.
_RUNNING = select(_other.c.key).where(
    _other.c.handler_id == bindparam("handler"),
    _other.c.counted.is_not(None),
    _other.c.claim != bindparam("token"),
)
_AHEAD = _previous(_other.c.priority).scalar_subquery()
_OUT_OF_TURN = select(d.subject, d.key, d.priority, _AHEAD).where(
    _MINE, among(d.subject, "subjects"), _AHEAD.is_not(None) | d.key.in_(_RUNNING)
)
_PARK = update(deliveries).where(_MINE, among(d.subject, "subjects")).values(state=State.BLOCKED, **RELEASED)
_IN_LINES = _MINE & d.key.in_(bindparam("keys", expanding=True)) & HOLDS_ITS_PLACE
_PARK_THE_REST = (
    update(deliveries)
    .where(_IN_LINES, d.subject > bindparam("after"), d.priority >= bindparam("least"))
    # Spelt so that the planner walks the keys' index, and not all that is ready.
    .where(d.state.concat("") == State.READY, UNCLAIMED)
    .values(state=State.BLOCKED)
)
_HURRY = (
    update(deliveries)
    .where(_IN_LINES, d.subject < bindparam("before"), d.priority > bindparam("to"))
    .values(priority=bindparam("to"))
)


def park_out_of_turn(connection: Connection, handler_id: int, token: int, subjects: Sequence[int]) -> set[int]:
    """Release and park those of a fresh claim's deliveries that must wait, and return their subjects."""
    mine = {"handler": handler_id}
    late = connection.execute(_OUT_OF_TURN, {**mine, "token": token, "subjects": subjects}).all()
    if not late:
        return set()
    parked = {row.subject for row in late}
    connection.execute(_PARK, {**mine, "subjects": list(parked)})
    lines = list({row.key for row in late})
    least = max(row.priority for row in late)
    connection.execute(_PARK_THE_REST, {**mine, "keys": lines, "after": max(parked), "least": least})
    for subject, key, priority, ahead in late:
        if ahead is not None and ahead > priority:  # what holds up urgent work is urgent
            connection.execute(_HURRY, {**mine, "keys": [key], "before": subject, "to": priority})
    return parked


def unblock(connection: Connection, handler_id: int, keys: Collection[str]) -> None:
    """Make ready the first in line of each key, after a delivery with that key has left or been released."""
    if keys:
        connection.execute(
            _UNBLOCK[connection.dialect.name], {"handler": handler_id, "keys": to_json(list(keys)).decode()}
        )


_FIRST_IN_LINE = """
UPDATE bus_deliveries SET state = 'ready' WHERE handler_id = :handler AND state = 'blocked' AND subject {among}(
    SELECT (
        SELECT subject FROM bus_deliveries
        WHERE handler_id = :handler AND key = line.value AND state != 'failed' ORDER BY subject LIMIT 1
    ) FROM {keys} AS line
){end}"""
_UNBLOCK = {
    "sqlite": text(_FIRST_IN_LINE.format(among="IN ", keys="json_each(:keys)", end="")),
    "postgresql": text(
        _FIRST_IN_LINE.format(among="= ANY(ARRAY", keys="json_array_elements_text(CAST(:keys AS json))", end=")")
    ),
}
