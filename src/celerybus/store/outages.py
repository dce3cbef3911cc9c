"""What counts as an outage: trouble of the database as a whole, which is waited out and charged to no handler."""

from celerybus.store.backends.database import Database
from celerybus.store.backends.errors import Trouble as Trouble
from celerybus.store.backends.errors import brief as brief
from celerybus.store.backends.registry import classify as classify


def is_outage(error: BaseException) -> bool:
    """Whether an error from a statement of the bus's says that the database is away, full or busy.

    A handler can bring the same errors on itself, so for its statements `HandlerConnection.was_outage` decides.
    """
    return Trouble.OUTAGE in classify(error)


def kept_from_connecting(database: Database, error: BaseException, since: float, *, on_own_engine: bool) -> bool:
    """Whether it was an outage that left a handler without a connection. It may ask the server, so it blocks."""
    trouble = classify(error)
    if Trouble.CROWDED in trouble:
        return False
    if on_own_engine or Trouble.IN_TRANSITION in trouble:
        return Trouble.OUTAGE in trouble
    # An application's own engine may have run out of connections, or have the wrong password.
    return database.was_unreachable(since) or not database.takes_writes()
