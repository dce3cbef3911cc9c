"""What an error means for a delivery."""

import html
import json
import traceback
from types import TracebackType
from typing import NamedTuple
from urllib.parse import quote, quote_plus

from celerybus import payloads
from celerybus.delivery.attempt import Attempt
from celerybus.names import storable
from celerybus.outcomes import Outcome, PermanentError, RetryLater, Skip, TimeLimitExceeded, leaves_doubt

_ENGINE = ("celerybus.", "sqlalchemy.util.")
_AFTER_AN_OUTAGE = 1.0
_LONGEST_DETAIL = 2_000
_LONGEST_TRACEBACK = 20_000


class Verdict(NamedTuple):
    outcome: Outcome
    delay: float = 0.0


def is_shutdown(attempt: Attempt, error: BaseException) -> bool:
    """As against a handler that calls `sys.exit()` itself, which is just a failure."""
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and attempt.slice.executor.stopping)


def verdict_on(attempt: Attempt, error: BaseException) -> Verdict:
    if is_shutdown(attempt, error):
        return Verdict(Outcome.INTERRUPTED)
    if not attempt.timed_out:
        if attempt.outage:
            return Verdict(Outcome.INTERRUPTED, _AFTER_AN_OUTAGE)
        match error:
            case RetryLater():
                return Verdict(Outcome.POSTPONED, error.delay)
            case Skip():
                return Verdict(Outcome.SKIPPED)
            case PermanentError():
                return Verdict(Outcome.FAILED)

    wanted = attempt.retry.autoretry_for
    if attempt.timed_out:
        retried = issubclass(TimeoutError, wanted) or issubclass(TimeLimitExceeded, wanted)
    else:
        retried = isinstance(error, wanted) or Exception in wanted
    delay = attempt.retry.delay_after(attempt.failures + 1) if retried else None
    if delay is None:
        return Verdict(Outcome.FAILED)
    asked = getattr(error, "retry_after", None)  # a provider's Retry-After
    return Verdict(Outcome.RETRYING, max(delay, min(asked, 86_400)) if isinstance(asked, int | float) else delay)


def as_raised(attempt: Attempt, error: BaseException) -> BaseException:
    """A time limit may surface as a cancelled statement or task. This gives it its name."""
    if not attempt.timed_out:
        return error
    exceeded = TimeLimitExceeded(f"it ran for longer than its time limit of {attempt.retry.time_limit:g} s")
    return exceeded.with_traceback(error.__traceback__)


def describe(attempt: Attempt, error: BaseException) -> str:
    text = _message(error)
    if not isinstance(error, Skip | RetryLater):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return _safe(attempt, text)[:_LONGEST_DETAIL]


def judge(attempt: Attempt, error: BaseException) -> None:
    """Fill in the attempt's ending."""
    error = as_raised(attempt, error)
    attempt.outcome, attempt.delay = verdict_on(attempt, error)
    attempt.detail = describe(attempt, error)
    attempt.doubtful |= attempt.slice.handler.records_each and (
        attempt.outcome is Outcome.INTERRUPTED or leaves_doubt(error)
    )
    if attempt.outcome not in (Outcome.SKIPPED, Outcome.POSTPONED):
        keep_traceback(attempt, error)


def keep_traceback(attempt: Attempt, error: BaseException) -> None:
    attempt.error = error
    lines = traceback.format_exception(type(error), error, _from_users_code(error.__traceback__))
    attempt.traceback = _safe(attempt, "".join(lines))[-_LONGEST_TRACEBACK:]


def _from_users_code(whole: TracebackType | None) -> TracebackType | None:
    """Without the engine's frames that lead to the handler, unless the error is the engine's own."""
    rest = whole
    while rest is not None and rest.tb_frame.f_globals.get("__name__", "").startswith(_ENGINE):
        rest = rest.tb_next
    return rest or whole


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def _spellings(secret: str) -> list[str]:
    """As an error may quote it: from a literal, a request's body or a URL."""
    literals = (repr(secret), json.dumps(secret), repr(secret.encode(errors="replace"))[1:])
    urls = (quote(secret, safe=safe, errors="replace") for safe in ("", "/"))
    return [
        secret,
        html.escape(secret),
        quote_plus(secret, errors="replace"),
        *urls,
        *(each[1:-1] for each in literals),
    ]


def _safe(attempt: Attempt, text: str) -> str:
    handler = attempt.slice.handler
    secrets = {
        spelling
        for each in attempt.batch or [attempt]
        if each.work is not None
        for stored in handler.stored_texts(each.work)
        for secret in payloads.secrets_in(stored)
        for spelling in _spellings(secret)
        if secret
    }
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, payloads.MASK)
    return storable(text)
