"""A step, and the contexts of a workflow."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from celerybus.context import Context
from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.engine.functions import is_async
from celerybus.model import payloads
from celerybus.model.options import Retry
from celerybus.store.runs import StoredStep
from celerybus.workflows import typed
from celerybus.workflows.fingerprints import Arguments, sources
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

    def arguments(self) -> Arguments:
        return Arguments(self.function, self.args)

    def source(self) -> list[str]:
        return sources(self.function)

    def by_parameter(self, args: tuple[Any, ...]) -> dict[str, Any]:
        names = list(inspect.signature(self.function).parameters)[1:]
        return dict(zip(names if len(names) >= len(args) else map(str, range(len(args))), args, strict=False))

    def read(self, decoded: Any, unset: str | None = None) -> Any:
        with for_a_fix():
            return typed.restore(self.function, typed.RETURN, decoded, unset)

    def result_of(self, record: StoredStep) -> Any:
        return self.read(payloads.decode(record.result or "null"), record.unset)

    def in_transaction(self, attempt: Attempt, function: object, body: Callable[[], T]) -> T:
        """After an error the attempt keeps this step's retry options, which decide what comes of it."""
        usual, attempt.retry = attempt.retry, self.retry
        attempt.restart_time_limit()
        result = attempt.in_own_transaction(body, is_async=is_async(function))
        attempt.retry = usual
        attempt.restart_time_limit()
        return result


class StepContext(Context):
    def __init__(self, attempt: Attempt, declared: Declarations, key: str) -> None:
        super().__init__(attempt, declared)
        self._part = (key,)

    @property
    def idempotency_key(self) -> str:
        return f"{self._attempt.work.id}-{self._part[0]}"


class BodyContext(Context):
    """What `bus.emit` finds between steps, where it would be repeated at every resume."""

    def _open(self) -> NoReturn:
        raise NeedsAFix("A workflow may emit, notify, start or cancel only in a step, or by run.emit().")


class ReplayContext(BodyContext):
    """The same in a replay that has no attempt, and must have no effects."""

    def __init__(self, declared: Declarations) -> None:
        self._declared, self._ended = declared, False

    @property
    def _attempt(self) -> Attempt:  # type: ignore[override]
        return self._open()
