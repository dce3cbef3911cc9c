"""Records subscribers' first-time successes, which are nearly all endings, at the least cost."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, cast

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, delete, exc, text

from celerybus.store import packs
from celerybus.store.backends.statements import Statement, own_driver, spelt
from celerybus.store.deliveries import THESE, d
from celerybus.store.packs import BLOCK, FEWEST
from celerybus.store.sql import NOW, clock
from celerybus.store.tables import deliveries

if TYPE_CHECKING:
    from celerybus.store.backends.postgresql.handler_connection import PostgresHandlerConnection

_SPARSEST = 30


class Success(Protocol):
    subject: int
    duration: float


_HELD = delete(deliveries).where(d.claim == bindparam("token"))
_REMOVE = Statement(_HELD.where(THESE).returning(d.subject))
_REMOVE_SPAN = Statement(
    _HELD.where(d.handler_id == bindparam("handler"), d.subject.between(bindparam("first"), bindparam("last")))
)
_INTO = "INSERT INTO bus_attempts (handler_id, number, outcome, subject, duration, finished_at)"
_ADD_ATTEMPTS = spelt(
    _INTO + " SELECT :handler, 1, 'done', CAST(key AS bigint), CAST(value AS double precision) / 1e6, {now} FROM {all}",
    all=("json_each_text(CAST(:microseconds AS json))", "json_each(:microseconds)"),
)


def record(
    connection: Connection, handler_id: int, token: int, successes: Sequence[Success], *, whole_claim: bool
) -> set[int]:
    """Returns the subjects that the claim has lost. `whole_claim` says that it holds nothing else."""
    subjects = [success.subject for success in successes]
    first, last = min(subjects), max(subjects)
    # Reading through a stretch of the index is several times as quick as looking each row up.
    dense = whole_claim and last - first < _SPARSEST * len(successes)
    fence = {"handler": handler_id, "token": token}
    lost = set()
    if not dense:
        lost = set(subjects) - {subject for (subject,) in _REMOVE.rows(connection, **fence, subjects=subjects)}
        successes = [success for success in successes if success.subject not in lost]
    elif not _REMOVE_SPAN.count(connection, **fence, first=first, last=last):  # a claim is only ever lost whole
        return set(subjects)
    _add(connection, handler_id, successes)
    return lost


def _add(connection: Connection, handler_id: int, successes: Sequence[Success]) -> None:
    by_block: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for success in successes:
        by_block[success.subject // BLOCK][success.subject] = int(success.duration * 1e6)
    if packed := {block: each for block, each in by_block.items() if len(each) >= FEWEST}:
        packs.add(connection, handler_id, packed)
    if single := {subject: took for block in by_block.keys() - packed for subject, took in by_block[block].items()}:
        _ADD_ATTEMPTS.send(connection, handler=handler_id, microseconds=to_json(single).decode())


# If the claim is lost the subject is NULL, which is an error, and the server skips the COMMIT behind it.
def _mark(handler: object, token: object, subject: object, duration: object, clock_offset: object) -> str:
    return (
        f"WITH gone AS (DELETE FROM bus_deliveries WHERE handler_id = {handler} AND claim = {token} "
        f"AND subject = {subject} RETURNING subject) "
        f"{_INTO} VALUES ({handler}, 1, 'done', (SELECT subject FROM gone), {duration}, {NOW[0].format(clock_offset)})"
    )


_MARK = Statement(text(_mark(":handler", ":token", ":subject", ":duration", ":clock_offset")))
_NOT_NULL_VIOLATION = "23502"


def mark_and_commit(connection: Connection, handler_id: int, token: int, success: Success) -> bool:
    """One success and the handler's COMMIT in a single round trip, on psycopg. False if the claim is lost."""
    held = cast("PostgresHandlerConnection", connection)
    try:
        if own_driver(connection):
            _MARK.send(connection, handler=handler_id, token=token, subject=success.subject, duration=success.duration)
            held.commit_now()
        else:  # a second statement can follow only one without parameters; these numbers are all our own
            held.commit_now(_mark(handler_id, token, success.subject, success.duration, clock.offset))
    except exc.DBAPIError as error:
        diagnosis = getattr(error.orig, "diag", None)
        if diagnosis and (diagnosis.sqlstate, diagnosis.table_name) == (_NOT_NULL_VIOLATION, "bus_attempts"):
            return False
        raise
    return True
