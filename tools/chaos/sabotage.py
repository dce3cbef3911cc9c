"""Breaks the engine from outside, to show that the audit can fail."""

from collections import Counter

from sqlalchemy import Connection

from celerybus.engine import verdicts
from celerybus.engine.attempt import Attempt
from celerybus.model.outcomes import Outcome
from celerybus.store.backends.statements import Statement

_FREE_FAILURES = 3


def break_fence() -> None:
    """A process that has lost its claim is not stopped from committing."""
    Statement.require = _require_nothing  # type: ignore[method-assign]


def break_retries() -> None:
    """Each process takes a delivery's first failures for outages, which spend no retry. All still ends as it should."""
    true_verdict_on, failures = verdicts.verdict_on, Counter[tuple[str, int]]()

    def verdict_on(attempt: Attempt, error: BaseException) -> verdicts.Verdict:
        delivery = attempt.slice.handler.name, attempt.subject
        failures[delivery] += 1
        if failures[delivery] <= _FREE_FAILURES and not attempt.timed_out and delivery[0].startswith("raises"):
            return verdicts.Verdict(Outcome.INTERRUPTED)
        return true_verdict_on(attempt, error)

    verdicts.verdict_on = verdict_on


def _require_nothing(self: Statement, connection: Connection, rows: int, **parameters: object) -> None:
    self.send(connection, **parameters)
