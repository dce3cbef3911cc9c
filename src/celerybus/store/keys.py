"""One delivery at a time for each key, in order.

The deliveries with one key form a *line*. A delivery that must wait is *blocked* until it is first in line.

A claim takes ready rows as usual, then blocks those that are not first in line. Each is blocked once and unblocked
once, so neither many keys nor one long line makes claims scan. A failed delivery leaves its line. A claim whose
deliveries run one after another may keep the first several of a line, and records each before it starts the next.

Claims take the handler's lock exclusively and everything that unblocks takes it shared, so no row is blocked
behind one that is just finishing. A handler at REPEATABLE READ cannot see what was blocked after its snapshot, so its
key is unblocked once more after its commit, and a worker looks now and then for lines that a crash left stranded.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Connection, Integer, and_, bindparam, case, func, literal_column, select, update

from celerybus.model import payloads
from celerybus.model.names import digest, key_from
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.deliveries import PARTITIONED, RELEASED, THESE, UNCLAIMED, d
from celerybus.store.sql import constant, one_of
from celerybus.store.tables import State, deliveries


def key_of(payload: str, key_field: str | None) -> str | None:
    if not key_field:
        return key_field
    try:
        value = payloads.decode(payload).get(key_field)
        if isinstance(value, payloads.SECRETS):
            return digest(value.get_secret_value())
        return None if value is None else key_from(value)
    except Exception:
        return digest(payload)  # what is wrong with one payload must not stop the fan-out of a whole batch


def in_line(of: Any, handler_id: Any) -> ColumnElement[bool]:
    """The deliveries that are in a line. Only the index of keys has `+ 0`, so the planner can choose no other."""
    return and_(of.handler_id + literal_column("0") == handler_id, of.state != constant(State.FAILED))


_HANDLER = bindparam("handler", type_=Integer)
_other = deliveries.alias("other").c
_AHEAD = (
    select(_other.subject)
    .where(in_line(_other, _HANDLER), _other.key == d.key, _other.subject < d.subject)
    .order_by(_other.subject.desc())
    .limit(1)
)
# A later delivery may be running, if this one's emit committed late or a person has retried it.
_RUNNING = select(_other.key).where(
    _other.handler_id == _HANDLER, _other.counted.is_not(None), _other.claim != bindparam("token")
)
_NOT_FIRST = Statement(
    select(
        d.subject,
        d.key,
        d.priority,
        _AHEAD.scalar_subquery().label("ahead"),
        _AHEAD.with_only_columns(_other.priority).scalar_subquery().label("priority_ahead"),
        d.key.in_(_RUNNING).label("runs_elsewhere"),
    ).where(
        d.handler_id == _HANDLER,
        d.counted.is_not(None),
        d.claim == bindparam("token"),
        _AHEAD.scalar_subquery().is_not(None) | d.key.in_(_RUNNING),
    )
)
_BLOCKING = update(deliveries).values(state=constant(State.BLOCKED))
_BLOCK = Statement(_BLOCKING.where(THESE).values(RELEASED))
_BLOCK_THE_REST = Statement(
    _BLOCKING.where(
        in_line(d, _HANDLER),
        one_of(d.key, "keys"),
        d.subject > bindparam("after"),
        d.priority >= bindparam("least"),
        # Spelt so that the index of ready work is not chosen.
        d.state.concat(constant("")).in_([constant(State.READY), constant(State.PARTITIONED)]),
        UNCLAIMED,
    )
)
_HURRY = Statement(
    update(deliveries)
    .where(in_line(d, _HANDLER), d.key == bindparam("line"), d.subject < bindparam("before"))
    .where(d.priority > bindparam("to"))
    .values(priority=bindparam("to"), state=case((PARTITIONED, constant(State.READY)), else_=d.state))
)
_UNBLOCK = spelt(
    "UPDATE bus_deliveries SET state = 'ready' WHERE state = 'blocked' AND {at_addresses((SELECT ("
    "SELECT {address} FROM bus_deliveries WHERE handler_id + 0 = :handler AND state != 'failed' AND key = line.value "
    "ORDER BY subject LIMIT 1) FROM {texts(:keys)} AS line))}"
)


def block_those_behind(connection: Connection, handler_id: int, token: int, order: Sequence[int] = ()) -> set[int]:
    """Release and block those of a fresh claim's deliveries that must wait, and return their subjects.

    If they will run one after another, `order` has their subjects, and those behind one of the claim's own may stay.
    """
    not_first = {row.subject: row for row in _NOT_FIRST.rows(connection, handler=handler_id, token=token)}
    may_stay: set[int] = set()
    for subject in order:
        row = not_first.get(subject)
        if row is None or (row.ahead in may_stay and not row.runs_elsewhere):
            may_stay.add(subject)
    late = [row for row in not_first.values() if row.subject not in may_stay]
    if not late:
        return set()
    blocked = {row.subject for row in late}
    _BLOCK.send(connection, handler=handler_id, subjects=blocked)
    lines, least = {row.key for row in late}, max(row.priority for row in late)
    _BLOCK_THE_REST.send(connection, handler=handler_id, keys=lines, after=max(blocked), least=least)
    for subject, key, priority, _, ahead, _ in late:
        if ahead is not None and ahead > priority:  # a delivery that urgent work waits for becomes as urgent
            _HURRY.send(connection, handler=handler_id, line=key, before=subject, to=priority)
    return blocked


_LINE = (d.handler_id + literal_column("0"), d.key)
_ALL_BLOCKED = (
    select(*_LINE)
    .where(d.key.is_not(None), d.state != constant(State.FAILED))
    .group_by(*_LINE)
    .having(func.max(d.state) == constant(State.BLOCKED))  # "blocked" sorts first, so then all are blocked
)


def stranded(connection: Connection) -> dict[int, list[str]]:
    """For each handler, the keys that have blocked deliveries and no others. This reads every delivery with a key."""
    lines = defaultdict(list)
    for handler_id, key in connection.execute(_ALL_BLOCKED):
        lines[handler_id].append(key)
    return lines


def unblock(connection: Connection, handler_id: int, keys: Collection[str]) -> None:
    """Make ready the first in line of each key, after a delivery with that key has left or been released."""
    if keys:
        _UNBLOCK.send(connection, handler=handler_id, keys=to_json(list(keys)).decode())
