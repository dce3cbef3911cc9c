"""One round trip to PostgreSQL through `psycopg.pq`. Unlike psycopg's own calls, it can give up on a silent server."""

import asyncio
import math
import select
from contextlib import suppress

import psycopg
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus
from psycopg.pq.abc import PGconn, PGresult

_WAKE_EVERY = 0.1  # seconds: a time limit's exception reaches a thread only while it runs Python
_BAD, _SYNC, _FAILED = ConnStatus.BAD, ExecStatus.PIPELINE_SYNC, ExecStatus.FATAL_ERROR


class Unanswered(psycopg.OperationalError, TimeoutError):
    pass


def round_trip(pgconn: PGconn, patience: float | None, results: list[PGresult]) -> None:
    """Send the commands that libpq has been given, and add their results to `results` as they come."""
    while pgconn.flush():
        _wait(pgconn, select.POLLIN | select.POLLOUT, patience)  # the server may not read on until it is read from
    while True:
        while pgconn.is_busy():
            _wait(pgconn, select.POLLIN, patience)
        if (result := pgconn.get_result()) is None:  # the end of one command's results
            if not pgconn.pipeline_status:
                return
            if pgconn.status == _BAD:
                raise psycopg.OperationalError("the connection is lost")
        elif (status := result.status) == _SYNC:
            pgconn.exit_pipeline_mode()
            return
        else:
            results.append(result)
            # The end of its results is at hand. Asking `is_busy` would hand the GIL to another thread for nothing.
            if status != _FAILED and pgconn.pipeline_status:
                pgconn.get_result()


async def answer_begins(pgconn: PGconn, patience: float | None) -> None:
    """Wait on the event loop until the server answers, after which `round_trip` has all of it at hand."""
    loop, socket = asyncio.get_running_loop(), pgconn.socket
    answered: asyncio.Future[bool] = loop.create_future()

    def settle(in_time: bool) -> None:
        if not answered.done():
            answered.set_result(in_time)

    loop.add_reader(socket, settle, True)
    timer = loop.call_later(patience or math.inf, settle, False)
    try:
        if not pgconn.flush() and not await answered:
            raise _unanswered(patience)
    finally:
        timer.cancel()
        loop.remove_reader(socket)


def _unanswered(patience: float | None) -> Unanswered:
    return Unanswered(f"The database did not answer within {patience:g} s.")


def _wait(pgconn: PGconn, events: int, patience: float | None) -> None:
    poll, waited = select.poll(), 0.0
    poll.register(pgconn.socket, events)
    while not poll.poll(_WAKE_EVERY * 1000):
        waited += _WAKE_EVERY  # not by the clock: while another thread keeps the GIL, the server is not to blame
        if patience is not None and waited >= patience and not poll.poll(0):
            raise _unanswered(patience)
    pgconn.consume_input()


def error_in(result: PGresult, encoding: str) -> psycopg.Error:
    """The exception that psycopg would raise."""
    code = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    kind: type[psycopg.Error] = psycopg.DatabaseError if code else psycopg.OperationalError
    for known in (f"{code[:2]}000", code):
        with suppress(KeyError):
            kind = psycopg.errors.lookup(known)
    severity = result.error_field(DiagnosticField.SEVERITY) or b""
    message = result.error_message.removeprefix(severity + b":").decode(encoding, "replace").strip()
    return kind(message, info=result, encoding=encoding)
