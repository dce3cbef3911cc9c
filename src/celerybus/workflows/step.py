"""A step, and the contexts of a workflow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from celerybus import payloads
from celerybus.context import Context
from celerybus.delivery.attempt import Attempt
from celerybus.errors import BusError
from celerybus.names import digest
from celerybus.options import Retry
from celerybus.outcomes import PermanentError


@dataclass(slots=True)
class Step:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    compensate: Callable[..., Any] | None
    retry: Retry
    holds: bool  # for a person, if it fails with its outcome unknown

    def fingerprint(self) -> str:
        """Tells two calls of one function apart. Arguments that cannot be stored count by their type."""
        return digest(*map(_identity, self.args))


def _identity(argument: object) -> str:
    try:
        return payloads.masked(payloads.encode(argument))
    except BusError:
        return type(argument).__name__


class StepContext(Context):
    def __init__(self, attempt: Attempt, place: str) -> None:
        super().__init__(attempt)
        self._place = (place,)

    @property
    def idempotency_key(self) -> str:
        return f"{self._attempt.work.id}-{self._place[0]}"


class WritesOutsideAStep(BusError, PermanentError):
    pass


class BodyContext(Context):
    """What `bus.emit` finds between steps, where it would be repeated at every resume."""

    def _open(self) -> NoReturn:
        raise WritesOutsideAStep("A workflow may emit, notify or start only in a step, or by run.emit().")
