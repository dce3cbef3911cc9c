"""What a workflow is given."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from inspect import isfunction
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, TypeVarTuple, Unpack, get_args, overload

from pydantic import BaseModel

from celerybus.context import Context
from celerybus.engine.functions import check_signature
from celerybus.events.emit import Data, EmitOptions
from celerybus.model.checking import refuse_unknown
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.events import Event
from celerybus.model.names import checked_name, storable
from celerybus.model.options import RetryOptions
from celerybus.workflows.fork import Fork, calls_for
from celerybus.workflows.history import Entry
from celerybus.workflows.replay import Replay
from celerybus.workflows.signals import for_a_fix
from celerybus.workflows.start import Startable
from celerybus.workflows.step import Step
from celerybus.workflows.typed import name_of
from celerybus.workflows.wait import Wait

A = TypeVar("A")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
P = ParamSpec("P")
Model = TypeVar("Model", bound=BaseModel)
Ts = TypeVarTuple("Ts")

OnUnknown = Literal["compensate", "hold"]
Events = Sequence[type[BaseModel] | str]
Match = Mapping[Any, Any]  # each field's value, or such a mapping for each event


class StepOptions(RetryOptions, total=False):
    name: str  # what it is recorded as, so that its function can be renamed under unfinished runs
    on_unknown: OnUnknown


class Branch(Generic[R_co]):
    """What `run.spawn` returns."""

    def __init__(self, execution: Replay, fork: Fork, entry: Entry) -> None:
        self._execution, self._fork, self._entry = execution, fork, entry

    def result(self) -> R_co:
        """Wait for it without holding a process. If it fails for good, the whole run is undone."""
        with self._execution.called():
            result: R_co = self._execution.join(self._fork, self._entry)[0]
            return result


class Run:
    """A workflow's function is called from the top at each resume, so outside its steps it must only decide.

    To make another workflow a part of this one, call it: `refund_order(run, order_id)`.
    """

    def __init__(self, execution: Replay) -> None:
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
        _check(function, f"step {name}", *(f"argument {number}" for number in range(1, len(args) + 1)))
        if compensate is not None:  # found now, and not on the day that it is needed
            _check(compensate, f"compensation of {name}", "the step's result")
        retry = self._execution.retry.overridden(options)
        holds, minds_doubt = on_unknown == "hold", compensate is not None or "on_unknown" in options
        return Step(name, function, args, compensate, retry, holds, bool(given_name), minds_doubt=minds_doubt)

    def sleep(self, duration: Duration) -> None:
        """Wait without holding a process."""
        with self._execution.called():
            with for_a_fix():
                length = seconds(duration, "A sleep")
            self._execution.sleep(length)

    @overload
    def wait_for(self, event: type[Model], /, *, match: Match | None = None, timeout: None = None) -> Event[Model]: ...
    @overload
    def wait_for(
        self, event: type[Model], /, *, match: Match | None = None, timeout: Duration | None
    ) -> Event[Model] | None: ...
    @overload
    def wait_for(self, event: str | Events, /, *, match: Match | None = None, timeout: None = None) -> Event[Any]: ...
    @overload
    def wait_for(
        self, event: str | Events, /, *, match: Match | None = None, timeout: Duration | None
    ) -> Event[Any] | None: ...
    def wait_for(self, event: Any, /, *, match: Any = None, timeout: Any = None) -> Any:
        """The oldest event since the run's start whose fields match, and that no wait has taken. None at the timeout.

        Given a list, whichever of them comes first. It holds no process.
        """
        with self._execution.called():
            with for_a_fix():
                wait = Wait(self._execution.declared.catalog, event, match, timeout)
            return self._execution.wait_for(wait)

    @overload
    def spawn(self, workflow: Callable[Concatenate["Run", P], R], /, *args: P.args, **named: P.kwargs) -> Branch[R]: ...
    @overload
    def spawn(
        self,
        step: Callable[[Context, *Ts], Awaitable[R]],
        /,
        *args: *Ts,
        compensate: Callable[[Context, R], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> Branch[R]: ...
    @overload
    def spawn(
        self,
        step: Callable[[Context, *Ts], R],
        /,
        *args: *Ts,
        compensate: Callable[[Context, R], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> Branch[R]: ...
    def spawn(self, function: Any, /, *args: Any, **named: Any) -> Any:  # type: ignore[misc]
        """Run a workflow or a step as a branch, on any worker, and go on. This run ends only after the branch."""
        with self._execution.called():
            with for_a_fix():
                fork = self._fork("spawn", function, [args], named)
            return Branch(self._execution, fork, self._execution.fork(fork))

    @overload
    def map(
        self,
        workflow: Callable[Concatenate["Run", A, ...], R],
        items: Iterable[A],
        /,
        *,
        concurrency: int | None = None,
        **named: object,
    ) -> list[R]: ...
    @overload
    def map(
        self,
        step: Callable[[Context, A], Awaitable[R]],
        items: Iterable[A],
        /,
        *,
        concurrency: int | None = None,
        compensate: Callable[[Context, R], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> list[R]: ...
    @overload
    def map(
        self,
        step: Callable[[Context, A], R],
        items: Iterable[A],
        /,
        *,
        concurrency: int | None = None,
        compensate: Callable[[Context, R], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> list[R]: ...
    def map(self, function: Any, items: Any, /, *, concurrency: Any = None, **named: Any) -> Any:
        """A branch for each item, at most `concurrency` at a time. Waits for all, and returns the results in order."""
        with self._execution.called():
            with for_a_fix():
                if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
                    raise BusError(f"The concurrency of a map must be a whole number from 1, not {concurrency!r}.")
                calls = calls_for(items)
                limit = concurrency if concurrency is not None and concurrency < len(calls) else None
                fork = self._fork("map", function, calls, named, limit)
            return self._execution.join(fork, self._execution.fork(fork))

    def _fork(
        self, verb: str, function: Any, calls: list[tuple[Any, ...]], named: dict[str, Any], limit: int | None = None
    ) -> Fork:
        if isinstance(workflow := self._execution.declared.handlers.of_function(function), Startable):
            return Fork(verb, workflow, calls, named, limit)
        if _takes_a_run(function):
            raise BusError(f"{name_of(function)} takes a run, so to be a branch it needs @bus.workflow.")
        step = self._checked(function, calls[0] if calls else (None,), named.pop("compensate", None), named)
        return Fork(verb, step, calls, {}, limit)

    def patched(self, name: str) -> bool:
        """True, unless the run had already gone past this point before the code asked. It never changes for a run."""
        with self._execution.called():
            with for_a_fix():
                name = checked_name(name, "patch")
            return self._execution.patched(name)

    def emit(self, event: BaseModel | str, data: Data | None = None, **options: Unpack[EmitOptions]) -> None:
        """Emit when the run succeeds, and never if it does not."""
        with self._execution.called(), for_a_fix():
            self._execution.emit_on_success(event, data, options)


def _check(function: object, what: str, *parameters: str) -> None:
    """Reading a signature is a tenth of the time of a short step, so it is done once for each function's code."""
    shape = None
    if isfunction(function) and not function.__dict__:
        shape = function.__code__, len(function.__defaults__ or ()), *(function.__kwdefaults__ or ()), parameters
    if shape not in _checked_shapes:
        check_signature(function, what, "ctx", *parameters, inside_wrappers=False)
        if shape:
            _checked_shapes.add(shape)


_checked_shapes: set[object] = set()


def _takes_a_run(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_varnames[: min(code.co_argcount, 1)] == ("run",)
