"""What counts as an outage: trouble of the database as a whole, which is waited out and charged to no handler."""

import sqlite3

from sqlalchemy import exc

READ_ONLY = "25006"
DISK_FULL = "53100"

_SQLITE_OUTAGES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}
# libpq gives no code for an error while connecting.
_REFUSALS = (
    "authentication failed",
    "does not exist",
    "no password supplied",
    "pg_hba.conf",
    "invalid ",
    "unable to open",
    "unsupported startup parameter",
)
_CROWDED = ("too many clients", "too many connections", "connection slots", "no more connections allowed")


def _original(error: BaseException | None) -> BaseException | None:
    return error.orig if isinstance(error, exc.DBAPIError) else error


def sqlstate(error: BaseException | None) -> str:
    """PostgreSQL's code for an error from any driver, or ""."""
    error = _original(error)
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def sqlite_code(error: BaseException | None) -> int:
    return getattr(_original(error), "sqlite_errorcode", 0) & 0xFF


def is_outage(error: BaseException | None) -> bool:
    """Whether an error from a statement of ours says that the database is away, full or busy.

    A handler can bring the same errors on itself, so for its statements this is only a suspicion.
    """
    if isinstance(_original(error), sqlite3.Error):
        return sqlite_code(error) in _SQLITE_OUTAGES
    if isinstance(error, exc.DBAPIError) and (error.connection_invalidated or sqlstate(error) == READ_ONLY):
        return True
    return isinstance(error, exc.OperationalError | exc.TimeoutError)


def is_refusal(error: BaseException) -> bool:
    """Whether waiting for the database cannot help."""
    return any(words in brief(error) for words in _REFUSALS)


def is_in_transition(error: BaseException) -> bool:
    """Whether the server turned a connection away because it is starting, stopping or recovering."""
    return "the database system is" in str(error)


def is_crowded(error: BaseException) -> bool:
    """Whether the server, or a pooler, is up but has no connection to spare."""
    return any(words in str(error) for words in _CROWDED)


def is_silence(error: BaseException) -> bool:
    """Whether the server never answered, as against refusing or hanging up."""
    return isinstance(getattr(error, "orig", None), TimeoutError)


def is_handlers_own(error: BaseException) -> bool:
    """Whether PostgreSQL says itself that the trouble was with this one transaction."""
    too_slow = sqlstate(error) in ("25P03", "25P04") or "transaction timeout" in str(error)
    return too_slow or (sqlstate(error) == DISK_FULL and "pgsql_tmp" in str(error))


def brief(error: BaseException) -> str:
    """The driver's own first line, without the statement."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
