"""For type checkers: the signatures of `bus.run` and `bus.arun`."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, TypeVarTuple, overload

from celerybus.model.durations import Duration
from celerybus.workflows.run import Run

A = TypeVar("A")
B = TypeVar("B")
R = TypeVar("R")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")


class Runs(Protocol):
    """No keyword can be added to a function's own parameters, so beside `timeout=` only positions are checked."""

    @overload
    def __call__(self, workflow: Callable[Concatenate[Run, P], R], /, *args: P.args, **named: P.kwargs) -> R: ...
    @overload
    def __call__(self, workflow: Callable[[Run, *Ts], R], /, *args: *Ts, timeout: Duration, **named: object) -> R: ...
    @overload
    def __call__(  # type: ignore[overload-cannot-match]  # it is, by a call with timeout=
        self, workflow: Callable[Concatenate[Run, ...], R], /, *, timeout: Duration, **named: object
    ) -> R: ...
    @overload
    def __call__(
        self, workflow: Callable[Concatenate[Run, A, ...], R], a: A, /, *, timeout: Duration, **named: object
    ) -> R: ...
    @overload
    def __call__(
        self, workflow: Callable[Concatenate[Run, A, B, ...], R], a: A, b: B, /, *, timeout: Duration, **named: object
    ) -> R: ...


class AsyncRuns(Protocol):
    @overload
    def __call__(
        self, workflow: Callable[Concatenate[Run, P], R], /, *args: P.args, **named: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def __call__(
        self, workflow: Callable[[Run, *Ts], R], /, *args: *Ts, timeout: Duration, **named: object
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def __call__(  # type: ignore[overload-cannot-match]  # it is, by a call with timeout=
        self, workflow: Callable[Concatenate[Run, ...], R], /, *, timeout: Duration, **named: object
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def __call__(
        self, workflow: Callable[Concatenate[Run, A, ...], R], a: A, /, *, timeout: Duration, **named: object
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def __call__(
        self, workflow: Callable[Concatenate[Run, A, B, ...], R], a: A, b: B, /, *, timeout: Duration, **named: object
    ) -> Coroutine[Any, Any, R]: ...
