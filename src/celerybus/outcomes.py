"""How an attempt can end, and what a handler raises to choose."""

import sys
from enum import StrEnum

from celerybus.durations import Duration, seconds


class Outcome(StrEnum):
    DONE = "done"
    SKIPPED = "skipped"  # the handler raised Skip, or newer work took its place
    UNDONE = "undone"  # a workflow's run was compensated
    DISCARDED = "discarded"  # by a person
    POSTPONED = "postponed"  # RetryLater, or a workflow's sleep
    INTERRUPTED = "interrupted"  # by an outage of our own database, or a shutdown
    RETRYING = "retrying"
    CRASHED = "crashed"  # its process died
    FAILED = "failed"  # for good, until a person retries or discards it


# After these the delivery is over, and only its attempts remain.
FINAL = frozenset({Outcome.DONE, Outcome.SKIPPED, Outcome.UNDONE, Outcome.DISCARDED})


class RetryLater(Exception):
    """Roll back, and run again after `delay` without spending an attempt."""

    def __init__(self, delay: Duration, reason: str = "") -> None:
        super().__init__(delay, reason)
        self.delay = seconds(delay, "RetryLater's delay")
        self.reason = reason

    def __str__(self) -> str:
        return self.reason or f"retry in {self.delay:g} s"


class PermanentError(Exception):
    """Roll back, and fail at once: no retry could help."""


class Skip(Exception):
    """Roll back, and end without failing."""


class OutcomeUnknown(Exception):
    """A provider was asked to act and never answered, so it may or may not have acted."""


class TimeLimitExceeded(BaseException):
    """Raised inside a handler at its time limit. `except Exception` does not swallow it."""


def leaves_doubt(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, says that a provider may have acted."""
    doubtful: tuple[type[BaseException], ...] = (OutcomeUnknown, TimeLimitExceeded, TimeoutError)
    # These libraries' timeouts are no TimeoutError, and can only be raised once they are imported.
    for library, name in (("httpx", "ReadTimeout"), ("requests", "ReadTimeout")):
        if library in sys.modules:
            doubtful += (getattr(sys.modules[library], name),)
    while error is not None and not isinstance(error, doubtful):
        error = error.__cause__
    return error is not None
