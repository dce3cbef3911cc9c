"""Breaks the engine from outside, to show that the audit can fail."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import Connection

from celerybus.engine import verdicts
from celerybus.engine.attempt import Attempt
from celerybus.model.outcomes import Outcome
from celerybus.store import settling

_FREE_FAILURES = 3


def break_fence() -> None:
    settling.settle_in_handler = _settle_unfenced


def break_retries() -> None:
    """Each process takes a delivery's first failures for outages, which spend no retry. All still ends as it should."""
    true_verdict_on, failures = verdicts.verdict_on, Counter[tuple[str, int]]()

    def verdict_on(attempt: Attempt, error: BaseException) -> verdicts.Verdict:
        delivery = attempt.assignment.handler.name, attempt.subject
        failures[delivery] += 1
        if failures[delivery] <= _FREE_FAILURES and not attempt.timed_out and delivery[0].startswith("raises"):
            return verdicts.Verdict(Outcome.INTERRUPTED)
        return true_verdict_on(attempt, error)

    verdicts.verdict_on = verdict_on


def _settle_unfenced(
    connection: Connection, claim: settling.Claim, endings: Sequence[settling.Ending], **_: bool
) -> bool:
    """A process that has lost its claim is told that it still holds it, and so commits."""
    settling.settle(connection, claim, endings)
    return True
