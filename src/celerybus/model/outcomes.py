"""How an attempt can end, and what a handler raises to choose."""

from enum import StrEnum

from celerybus.model import raised
from celerybus.model.durations import Duration, seconds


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


def past_time_limit(limit: float) -> str:
    return f"it ran for longer than its time limit of {limit:g} s"


def retries_time_limits(autoretry_for: tuple[type[BaseException], ...]) -> bool:
    return issubclass(TimeoutError, autoretry_for) or issubclass(TimeLimitExceeded, autoretry_for)


# HTTP clients' errors share no base class, and they are known by name so that none need be imported. These are
# httpx's, requests', urllib3's, aiohttp's, botocore's and the standard library's.
_BEFORE_ASKING = frozenset(
    {"ConnectError", "ConnectTimeout", "ConnectTimeoutError", "ConnectionTimeoutError", "PoolTimeout"}
)
_NEVER_ANSWERED = frozenset(
    {
        "ChunkedEncodingError",
        "ClientPayloadError",
        "ConnectionClosedError",
        "ConnectionResetError",
        "DeadlineExceeded",
        "IncompleteRead",
        "OutcomeUnknown",
        "ReadError",
        "RemoteProtocolError",
        "ServerDisconnectedError",
        "TimeLimitExceeded",
    }
)


def _is_named(error: BaseException, names: frozenset[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _was_never_answered(error: BaseException) -> bool:
    timed_out = any("Timeout" in kind.__name__ for kind in type(error).__mro__)
    return (timed_out or _is_named(error, _NEVER_ANSWERED)) and not _is_named(error, _BEFORE_ASKING)


def _behind(error: BaseException) -> list[BaseException]:
    if _is_named(error, _BEFORE_ASKING):
        return []
    # An SDK often wraps a timeout without `from`. But a handler that catches one and then decides has the last word.
    decided = raised.is_a(error, PermanentError, Skip, RetryLater)
    cause = raised.cause_of(error, implicit_too=not decided)
    return [*raised.members_of(error), *([] if cause is None else [cause])]


def leaves_doubt(error: BaseException | None) -> bool:
    """Whether the error, or one that it holds or was raised from, says that a provider may have acted."""
    return error is not None and any(map(_was_never_answered, raised.walk(error, _behind)))
