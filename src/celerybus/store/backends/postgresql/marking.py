"""Marks a delivery done and commits its handler's transaction, in one round trip."""

from typing import Any

from sqlalchemy import exc, text

from celerybus.store.backends.postgresql.spelling import SPELLING
from celerybus.store.backends.spelling import clock
from celerybus.store.backends.statements import Statement, own_driver

_NOT_NULL_VIOLATION = "23502"


def _mark(handler: object, token: object, subject: object, duration: object, clock_offset: object) -> str:
    """If the claim is lost the attempt's subject is NULL, which is an error, so the server skips the COMMIT."""
    now = SPELLING.time_in.format(clock_offset)
    return (
        f"WITH gone AS (DELETE FROM bus_deliveries WHERE handler_id = {handler} AND claim = {token} "
        f"AND subject = {subject} RETURNING subject) "
        "INSERT INTO bus_attempts (handler_id, number, outcome, subject, duration, finished_at) "
        f"VALUES ({handler}, 1, 'done', (SELECT subject FROM gone), {duration}, {now})"
    )


_MARK = Statement(text(_mark(":handler", ":token", ":subject", ":duration", ":clock_offset")))


def mark_and_commit(connection: Any, handler_id: int, token: int, subject: int, duration: float) -> bool:
    """On a handler's connection of psycopg or psycopg2. False if the claim is lost."""
    try:
        if own_driver(connection):
            _MARK.send(connection, handler=handler_id, token=token, subject=subject, duration=duration)
            connection.commit_now()
        else:  # a second statement can follow only one without parameters; these numbers are all our own
            connection.commit_now(_mark(handler_id, token, subject, duration, clock.offset))
    except exc.DBAPIError as error:
        diagnosis = getattr(error.orig, "diag", None)
        if diagnosis and (diagnosis.sqlstate, diagnosis.table_name) == (_NOT_NULL_VIOLATION, "bus_attempts"):
            return False
        raise
    return True
