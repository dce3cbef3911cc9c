"""What a database's error means, in terms that suit every backend."""

from enum import Flag, auto

from sqlalchemy import exc


class Trouble(Flag):
    NONE = 0
    OUTAGE = auto()  # the database is away, full or busy
    REFUSED = auto()  # waiting cannot help, as with a wrong password
    IN_TRANSITION = auto()  # the server is starting, stopping or recovering
    CROWDED = auto()  # the server, or a pooler, is up but has no connection to spare
    SILENCE = auto()  # the server never answered, as against refusing or hanging up
    DENIED = auto()  # the user lacks a privilege
    LOST_A_LOCK = auto()  # a timeout, a deadlock or a stale snapshot, after which the transaction may be tried again


class TablesInUse(Exception):
    """An upgrade could not lock the tables promptly. Its transaction must be rolled back, and tried again."""


class Shortfall(Exception):
    """A statement changed another number of rows than was required, so its transaction must not commit."""

    MARK = "celerybus_other_number_of_rows"  # in the error with which a server says the same


def is_shortfall(error: BaseException) -> bool:
    return isinstance(error, Shortfall) or (isinstance(error, exc.DBAPIError) and Shortfall.MARK in brief(error))


def original(error: BaseException | None) -> BaseException | None:
    """The driver's error, if SQLAlchemy has wrapped it."""
    return error.orig if isinstance(error, exc.DBAPIError) else error


def brief(error: BaseException) -> str:
    """The driver's own first line, without the statement."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
