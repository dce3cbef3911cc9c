"""What an error means for a delivery."""

from types import SimpleNamespace

import pytest

from celerybus import PermanentError, RetryLater, Skip
from celerybus.engine.verdicts import verdict_on
from celerybus.model.options import Retry


def verdict(error, *, failures=0, timed_out=False, outage=False, **retry):
    host = SimpleNamespace(is_shutdown=lambda error: False)
    policy = Retry(retry_backoff=2, retry_jitter=False, **retry)
    attempt = SimpleNamespace(host=host, retry=policy, failures=failures, timed_out=timed_out, outage=outage)
    return tuple(verdict_on(attempt, error))


def asking_for(seconds):
    error = ConnectionError()
    error.retry_after = seconds
    return error


@pytest.mark.parametrize(
    ("error", "given", "expected"),
    [
        (ValueError(), {}, ("retrying", 2)),
        (ValueError(), {"failures": 3}, ("retrying", 16)),
        (ValueError(), {"failures": 3, "max_retries": 3}, ("failed", 0)),
        (ValueError(), {"autoretry_for": ConnectionError}, ("failed", 0)),
        (PermanentError("no"), {}, ("failed", 0)),
        (Skip("no need"), {}, ("skipped", 0)),
        (RetryLater(30), {"max_retries": 0}, ("postponed", 30)),
        (ValueError(), {"outage": True, "max_retries": 0}, ("interrupted", 1)),
        (Skip("too late"), {"timed_out": True}, ("retrying", 2)),
        (asking_for("60"), {}, ("retrying", 60)),
        (asking_for(1), {}, ("retrying", 2)),
        (asking_for("soon"), {}, ("retrying", 2)),
        (asking_for(10**9), {}, ("retrying", 86_400)),
        (BaseExceptionGroup("", [Skip("a"), ValueError()]), {}, ("retrying", 2)),
        (BaseExceptionGroup("", [ValueError(), PermanentError("b")]), {}, ("failed", 0)),
    ],
)
def test_the_verdict_on(error, given, expected):
    assert verdict(error, **given) == expected
