"""What ends an attempt at a run, besides a step's own error."""

from collections.abc import Iterator
from contextlib import contextmanager

from celerybus.engine.attempt import ClaimLost, GiveWay
from celerybus.model.errors import BusError
from celerybus.model.outcomes import PermanentError


class MustUndo(BaseException):
    """The run has failed for good or was cancelled, and its finished steps are to be compensated."""


class Parked(BaseException):
    """The attempt is recorded, and the run waits until an event or its branches wake it."""


class NeedsAFix(BusError, PermanentError):
    """A mistake in the code fails the run as it stands, to be retried after a fix. It undoes nothing."""


NOT_A_FAILURE = (MustUndo, Parked, NeedsAFix, ClaimLost, GiveWay)


@contextmanager
def for_a_fix() -> Iterator[None]:
    try:
        yield
    except BusError as error:
        raise NeedsAFix(str(error)).with_traceback(error.__traceback__) from None
