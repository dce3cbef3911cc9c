"""What an error means for a delivery."""

import html
import json
from datetime import timedelta
from types import TracebackType
from typing import NamedTuple
from urllib.parse import quote, quote_plus

from celerybus.engine.attempt import Attempt
from celerybus.model import payloads, raised
from celerybus.model.durations import LONGEST
from celerybus.model.names import storable
from celerybus.model.outcomes import (
    Outcome,
    PermanentError,
    RetryLater,
    Skip,
    TimeLimitExceeded,
    leaves_doubt,
    past_time_limit,
    retries_time_limits,
)
from celerybus.model.raised import is_a

_ENGINE = ("celerybus.", "sqlalchemy.util.")
_AFTER_AN_OUTAGE = 1.0
_LONGEST_RETRY_AFTER = 86_400.0
_LONGEST_DETAIL = 2_000
_LONGEST_TRACEBACK = 20_000
_MOST_SHOWN = 5  # of a group's errors

# Of the errors in a group, the one that comes last here decides.
_BY_GRAVITY = (Outcome.SKIPPED, Outcome.POSTPONED, Outcome.RETRYING, Outcome.FAILED, Outcome.INTERRUPTED)


class Verdict(NamedTuple):
    outcome: Outcome
    delay: float = 0.0


def inside(attempt: Attempt, error: BaseException) -> list[BaseException]:
    """The errors in a group, as a TaskGroup raises one. A group that has a meaning of its own stays whole."""
    meaningful = [kind for kind in attempt.retry.autoretry_for if issubclass(kind, BaseExceptionGroup)]

    def members(each: BaseException) -> list[BaseException]:
        return [] if is_a(each, PermanentError, Skip, RetryLater, *meaningful) else list(raised.members_of(each))

    return [each for each in raised.walk(error, members) if not members(each)] or [error]


def verdict_on(attempt: Attempt, error: BaseException) -> Verdict:
    verdicts = [_verdict_on_one(attempt, each) for each in inside(attempt, error)]
    return max(verdicts, key=lambda verdict: (_BY_GRAVITY.index(verdict.outcome), verdict.delay))


def _verdict_on_one(attempt: Attempt, error: BaseException) -> Verdict:
    retry = attempt.retry
    if attempt.host.is_shutdown(error):
        return Verdict(Outcome.INTERRUPTED)
    if attempt.timed_out:
        retried = retries_time_limits(retry.autoretry_for)
    elif attempt.outage:
        return Verdict(Outcome.INTERRUPTED, _AFTER_AN_OUTAGE)
    elif is_a(error, RetryLater):
        return Verdict(Outcome.POSTPONED, _seconds_in(error, "delay", otherwise=retry.retry_backoff))
    elif is_a(error, Skip):
        return Verdict(Outcome.SKIPPED)
    else:
        wanted = is_a(error, *retry.autoretry_for) or Exception in retry.autoretry_for
        retried = wanted and not is_a(error, PermanentError)
    delay = retry.delay_after(attempt.failures + 1) if retried else None
    if delay is None:
        return Verdict(Outcome.FAILED)
    asked = _seconds_in(error, "retry_after", otherwise=0.0)  # a provider's Retry-After
    return Verdict(Outcome.RETRYING, max(delay, min(asked, _LONGEST_RETRY_AFTER)))


def _seconds_in(error: BaseException, attribute: str, *, otherwise: float) -> float:
    def read() -> float:
        value = getattr(error, attribute)
        length = value.total_seconds() if isinstance(value, timedelta) else float(value)  # a header's is text
        return min(length, LONGEST) if length >= 0 else otherwise

    return raised.safely(read, otherwise)


def as_raised(attempt: Attempt, error: BaseException) -> BaseException:
    """A time limit may surface as a cancelled statement or task, and one error as a group. This names them."""
    if attempt.timed_out:
        exceeded = TimeLimitExceeded(past_time_limit(attempt.retry.time_limit))
        return exceeded.with_traceback(raised.traceback_of(error))
    first, *others = inside(attempt, error)
    return error if others else first


def describe(attempt: Attempt, error: BaseException) -> str:
    errors = inside(attempt, error)
    text = "; ".join(dict.fromkeys(map(_one_line, errors[:_MOST_SHOWN])))
    if len(errors) > _MOST_SHOWN:
        text += f"; and {len(errors) - _MOST_SHOWN} more"
    return _safe(attempt, text)[:_LONGEST_DETAIL]


def _one_line(error: BaseException) -> str:
    text = raised.message_of(error)
    if is_a(error, Skip, RetryLater):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def judge(attempt: Attempt, error: BaseException) -> None:
    """Fill in the attempt's ending."""
    error = as_raised(attempt, error)
    attempt.outcome, attempt.delay = verdict_on(attempt, error)
    attempt.detail = describe(attempt, error)
    if attempt.part and attempt.outcome in (Outcome.RETRYING, Outcome.FAILED):
        attempt.detail = f"{attempt.part} failed: {attempt.detail}"
    attempt.doubtful |= attempt.handler.records_each and (attempt.outcome is Outcome.INTERRUPTED or leaves_doubt(error))
    if attempt.outcome not in (Outcome.SKIPPED, Outcome.POSTPONED):
        keep_traceback(attempt, error)


def may_pass(failed: Attempt) -> bool:
    """Whether its error is of a kind that is retried, though it may have had no retries left."""
    if failed.error is None:
        return False
    with_retries = failed.again()
    with_retries.retry, with_retries.timed_out = failed.retry.overridden({"max_retries": None}), failed.timed_out
    return verdict_on(with_retries, failed.error).outcome is Outcome.RETRYING


def judge_alike(attempts: list[Attempt], failed: Attempt) -> None:
    """Charge them with another's error. Those with as many failures get one delay, and so stay a batch."""
    assert failed.error is not None
    by_failures: dict[int, Verdict] = {}
    for each in attempts:
        each.timed_out, each.error, each.detail = failed.timed_out, failed.error, failed.detail
        each.duration, each.batch = failed.duration, None
        if each.failures not in by_failures:
            by_failures[each.failures] = verdict_on(each, failed.error)
        each.outcome, each.delay = by_failures[each.failures]


def keep_traceback(attempt: Attempt, error: BaseException) -> None:
    attempt.error = error
    text = raised.formatted(error, _from_users_code(raised.traceback_of(error)))
    attempt.traceback = _safe(attempt, text)[-_LONGEST_TRACEBACK:]


def _from_users_code(whole: TracebackType | None) -> TracebackType | None:
    """Without the engine's frames that lead to the handler, unless the error is the engine's own."""
    rest = whole
    while rest is not None and str(rest.tb_frame.f_globals.get("__name__")).startswith(_ENGINE):
        rest = rest.tb_next
    return rest or whole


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
    handler = attempt.handler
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
