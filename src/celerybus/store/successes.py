"""Records subscribers' first-time successes, which are nearly all endings, in bulk.

On PostgreSQL this is the function `bus_succeed`, which the migration creates. A function keeps its plans behind a
pooler, keeps to its indexes inside a handler's own transaction, and can share a round trip with the COMMIT.
"""

from collections.abc import Sequence
from typing import Protocol

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, delete, exc

from celerybus.store.deliveries import d
from celerybus.store.sql import among, array_text, clock, is_sqlite
from celerybus.store.statements import Statement, command, on_driver, spelt
from celerybus.store.tables import deliveries

_CLAIM_LOST = "BUS01"
_SPARSEST = 30


class Success(Protocol):
    subject: int
    duration: float


_REMOVE = Statement(
    delete(deliveries)
    .where(d.handler_id == bindparam("handler"), d.claim == bindparam("token"), among(d.subject, "subjects"))
    .returning(d.subject)
)
_ADD_ATTEMPTS = spelt(
    "INSERT INTO bus_attempts (handler_id, number, outcome, subject, duration, finished_at) "
    "SELECT :handler, 1, 'done', CAST(key AS bigint), value, {now} FROM json_each(:durations)"
)


def record(
    connection: Connection, handler_id: int, token: int, successes: Sequence[Success], *, whole_claim: bool
) -> set[int]:
    """Returns the subjects that the claim has lost. `whole_claim` says that it holds nothing else."""
    if not is_sqlite(connection):
        call = _call(handler_id, token, successes, whole_claim, all_or_none=False)
        return set(on_driver(connection, call).fetchone()[0] or ())
    subjects = [success.subject for success in successes]
    held = {subject for (subject,) in _REMOVE.rows(connection, handler=handler_id, token=token, subjects=subjects)}
    durations = {success.subject: round(success.duration, 6) for success in successes if success.subject in held}
    _ADD_ATTEMPTS.count(connection, handler=handler_id, durations=to_json(durations).decode())
    return set(subjects) - held


def record_all_or_none(
    connection: Connection,
    handler_id: int,
    token: int,
    successes: Sequence[Success],
    *,
    whole_claim: bool,
    commit: bool,
) -> bool:
    """PostgreSQL only. If any was lost the function raises, and the server skips the COMMIT behind it."""
    call = _call(handler_id, token, successes, whole_claim, all_or_none=True)
    try:
        command(connection, f"{call}; COMMIT" if commit and "psycopg" in connection.dialect.driver else call)
    except exc.DBAPIError as error:
        if _CLAIM_LOST in (getattr(error.orig, "sqlstate", None), getattr(error.orig, "pgcode", None)):
            return False
        raise
    return True


def _call(handler_id: int, token: int, successes: Sequence[Success], whole_claim: bool, *, all_or_none: bool) -> str:
    """The values are written into the text, as a second statement can follow only one without parameters.

    All of them are numbers of our own.
    """
    subjects = [success.subject for success in successes]
    microseconds = [int(success.duration * 1e6) for success in successes]
    # Reading through a stretch of the index is several times as quick as looking each row up.
    first, last = min(subjects), max(subjects)
    span = f"'[{first},{last}]'" if whole_claim and 0 < last - first < _SPARSEST * len(subjects) else "NULL"
    arrays = f"'{array_text(subjects)}', '{array_text(microseconds)}'"
    return f"SELECT bus_succeed({handler_id:d}, {token:d}, {arrays}, {span}, '{clock.offset:f}', {all_or_none})"
