"""What PostgreSQL's errors mean, from whichever driver."""

from sqlalchemy import exc

from celerybus.store.backends.errors import Trouble, brief, original

READ_ONLY = "25006"
DISK_FULL = "53100"
CANCELLED = "57014"

_BY_CODE = {"42501": Trouble.DENIED, **dict.fromkeys(["55P03", "40P01", "40001"], Trouble.LOST_A_LOCK)}
# libpq gives no code for an error while connecting.
_REFUSALS = (
    "authentication failed",
    "does not exist",
    "no password supplied",
    "pg_hba.conf",
    "invalid ",
    "unsupported startup parameter",
)
_CROWDED = ("too many clients", "too many connections", "connection slots", "no more connections allowed")


def sqlstate(error: BaseException | None) -> str:
    error = original(error)
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def classify(error: BaseException) -> Trouble:
    is_unusable = isinstance(error, exc.DBAPIError) and (error.connection_invalidated or sqlstate(error) == READ_ONLY)
    signs = {
        Trouble.OUTAGE: is_unusable or isinstance(error, exc.OperationalError | exc.TimeoutError),
        Trouble.REFUSED: any(words in brief(error) for words in _REFUSALS),
        Trouble.IN_TRANSITION: "the database system is" in str(error),
        Trouble.CROWDED: any(words in str(error) for words in _CROWDED),
        Trouble.SILENCE: isinstance(getattr(error, "orig", None), TimeoutError),
    }
    trouble = _BY_CODE.get(sqlstate(error), Trouble.NONE)
    for each, is_seen in signs.items():
        trouble |= each if is_seen else Trouble.NONE
    return trouble


def is_crowded(error: BaseException) -> bool:
    return Trouble.CROWDED in classify(error)


def is_handlers_own(error: BaseException) -> bool:
    """Whether the server itself says that the trouble was with this one transaction."""
    too_slow = sqlstate(error) in ("25P03", "25P04") or "transaction timeout" in str(error)
    return too_slow or (sqlstate(error) == DISK_FULL and "pgsql_tmp" in str(error))
