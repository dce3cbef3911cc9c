"""Bounds the wake-ups to one unanswered for each lane: a handler at one level. Idle processes get a copy each."""

import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, delete, select, update

from celerybus.store.backends.later import Later
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.sql import now, seconds_since
from celerybus.store.tables import wake_ups


class Lane(NamedTuple):
    handler_id: int
    level: int


class WakeUp(NamedTuple):
    lane: Lane
    token: int


def new_token() -> int:
    return _tokens.getrandbits(52)  # exact in any JSON reader


_tokens = random.SystemRandom()  # an application may seed the shared generator


# The empty update locks the row, so a task that answers the earlier wake-up waits for our commit, and then sees
# the work that we add.
_RESERVE = spelt(
    "INSERT INTO bus_wake_ups (handler_id, level, token, sent_at) "
    "SELECT CAST({item(0)} AS int), CAST({item(1)} AS int), :token, {now} FROM {arrays(:lanes)} WHERE true "
    "ON CONFLICT (handler_id, level) DO UPDATE SET token = bus_wake_ups.token RETURNING handler_id, level, token"
)


def reserve(connection: Connection, lanes: Collection[Lane]) -> Sequence[WakeUp]:
    """The wake-ups to publish once this commits: one for each of the lanes that has none on its way."""
    if not lanes:
        return []
    token = new_token()
    rows = _RESERVE.rows_later(connection, token=token, lanes=to_json(sorted(lanes)).decode())
    return Later(lambda: [WakeUp(Lane(handler_id, level), token) for handler_id, level, kept in rows if kept == token])


_THIS = (wake_ups.c.handler_id == bindparam("handler")) & (wake_ups.c.level == bindparam("at_level"))
_ANSWER = Statement(delete(wake_ups).where(_THIS, wake_ups.c.token == bindparam("given")))
_REPLACE = update(wake_ups).where(_THIS).values(token=bindparam("given"), sent_at=now())
_AGES = select(wake_ups.c.handler_id, wake_ups.c.level, seconds_since(wake_ups.c.sent_at))


def _parameters(wake_up: WakeUp) -> dict[str, int]:
    return {"handler": wake_up.lane.handler_id, "at_level": int(wake_up.lane.level), "given": wake_up.token}


def answer(connection: Connection, wake_up: WakeUp) -> None:
    """Let the lane have a new wake-up. Answering one that has been replaced does nothing, so doubles die out."""
    _ANSWER.send(connection, **_parameters(wake_up))


def replace(connection: Connection, lanes: Collection[Lane]) -> list[WakeUp]:
    fresh = [WakeUp(lane, new_token()) for lane in sorted(lanes)]
    if fresh:
        connection.execute(_REPLACE, [_parameters(wake_up) for wake_up in fresh])
    return fresh


def ages(connection: Connection) -> dict[Lane, float]:
    """How many seconds each outstanding wake-up has been on its way."""
    return {Lane(handler_id, level): age for handler_id, level, age in connection.execute(_AGES)}
