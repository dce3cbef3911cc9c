"""A step, and the contexts of a workflow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from celerybus import payloads
from celerybus.context import Context
from celerybus.delivery.attempt import Attempt
from celerybus.delivery.handler import is_async
from celerybus.errors import BusError
from celerybus.names import digest
from celerybus.options import Retry
from celerybus.store.runs import StoredStep
from celerybus.workflows import typed
from celerybus.workflows.signals import NeedsAFix, for_a_fix

T = TypeVar("T")


@dataclass(slots=True)
class Step:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    compensate: Callable[..., Any] | None
    retry: Retry
    holds: bool  # for a person, if it fails with its outcome unknown
    is_named: bool  # by the workflow, which thus vouches that it is the same step wherever its function lives
    minds_doubt: bool = False  # it is recorded before it is called, so that no crash can hide that it was

    def arguments(self) -> str:
        """Tells two calls of one function apart. Arguments that cannot be stored count by their type."""
        function = self.function
        bound = (*function.args, *function.keywords.values()) if isinstance(function, partial) else ()
        return digest(*map(_identity, (*bound, *self.args)))

    def source(self) -> str:
        """Tells two functions of one name apart: by their module, and lambdas by what they call."""
        function = self.function.func if isinstance(self.function, partial) else self.function
        calls = function.__code__.co_names if typed.name_of(function) == "<lambda>" else ()
        return digest(getattr(function, "__module__", None), calls)[:8]

    def result_of(self, record: StoredStep) -> Any:
        return self.result_from(record.result)

    def result_from(self, stored: str | None) -> Any:
        with for_a_fix():
            return typed.restore(self.function, typed.RETURN, payloads.decode(stored or "null"))

    def in_unit(self, attempt: Attempt, function: object, body: Callable[[], T]) -> T:
        """After an error the attempt keeps this step's retry options, which decide what comes of it."""
        usual, attempt.retry = attempt.retry, self.retry
        attempt.restart_time_limit()
        result = attempt.in_own_unit(body, is_async=is_async(function))
        attempt.retry = usual
        attempt.restart_time_limit()
        return result


def _identity(argument: object) -> str:
    if isinstance(argument, Iterator):  # reading it would leave nothing for the step
        return type(argument).__name__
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


class BodyContext(Context):
    """What `bus.emit` finds between steps, where it would be repeated at every resume."""

    def _open(self) -> NoReturn:
        raise NeedsAFix("A workflow may emit, notify or start only in a step, or by run.emit().")
