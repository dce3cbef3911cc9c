"""What a workflow is given."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, TypeVar, TypeVarTuple, Unpack, get_args, overload

from pydantic import BaseModel

from celerybus.context import Context
from celerybus.engine.functions import check_signature
from celerybus.events.emit import Data, EmitOptions
from celerybus.model.checking import refuse_unknown
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.names import storable
from celerybus.model.options import RetryOptions
from celerybus.workflows.execution import Execution
from celerybus.workflows.signals import for_a_fix
from celerybus.workflows.step import Step
from celerybus.workflows.typed import name_of

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

OnUnknown = Literal["compensate", "hold"]


class StepOptions(RetryOptions, total=False):
    name: str  # what it is recorded as, so that its function can be renamed under unfinished runs
    on_unknown: OnUnknown


class Run:
    """A workflow's function is called from the top at each resume, so outside its steps it must only decide.

    To make another workflow a part of this one, call it: `refund_order(run, order_id)`.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    @property
    def id(self) -> str:
        return self._execution.run_id

    @overload
    def step(
        self,
        function: Callable[[Context, *Ts], Awaitable[R]],
        /,
        *args: *Ts,
        compensate: Callable[[Context, R], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> R: ...
    @overload
    def step(
        self,
        function: Callable[[Context, *Ts], R],
        /,
        *args: *Ts,
        compensate: Callable[[Context, R], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> R: ...
    def step(self, function: Any, /, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        """Call `function(ctx, *args)` and commit its writes with its result, or return the result it gave before.

        If a later step fails for good, `compensate(ctx, result)` is called.
        """
        with self._execution.called():
            with for_a_fix():
                step = self._checked(function, args, options.pop("compensate", None), options)
            return self._execution.step(step)

    def _checked(self, function: Any, args: tuple[Any, ...], compensate: Any, options: Mapping[str, Any]) -> Step:
        refuse_unknown(options, StepOptions.__annotations__, "an option of a step (its arguments go by position)")
        if not callable(function) or not (compensate is None or callable(compensate)):
            raise BusError("A step and its compensation must be functions.")
        on_unknown = options.get("on_unknown", "compensate" if compensate is None else "hold")
        if on_unknown not in get_args(OnUnknown):
            raise BusError(f"on_unknown must be 'compensate' or 'hold', not {on_unknown!r}.")
        given_name = options.get("name")
        name = storable(str(given_name or name_of(function)))
        numbered = (f"argument {number}" for number in range(1, len(args) + 1))
        check_signature(function, f"step {name}", "ctx", *numbered, inside_wrappers=False)
        if compensate is not None:  # found now, and not on the day that it is needed
            check_signature(compensate, f"compensation of {name}", "ctx", "the step's result", inside_wrappers=False)
        retry = self._execution.retry.overridden(options)
        holds, minds_doubt = on_unknown == "hold", compensate is not None or "on_unknown" in options
        return Step(name, function, args, compensate, retry, holds, bool(given_name), minds_doubt=minds_doubt)

    def sleep(self, duration: Duration) -> None:
        """Wait without holding a process."""
        with self._execution.called():
            with for_a_fix():
                length = seconds(duration, "A sleep")
            self._execution.sleep(length)

    def emit(self, event: BaseModel | str, data: Data | None = None, **options: Unpack[EmitOptions]) -> None:
        """Emit when the run succeeds, and never if it does not."""
        with self._execution.called(), for_a_fix():
            self._execution.emit_on_success(event, data, options)
