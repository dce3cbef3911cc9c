"""For type checkers: the signature of `bus.start` and `bus.astart`."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar, TypeVarTuple, overload

from celerybus.workflows.run import Run

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
S_contra = TypeVar("S_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


class Starts(Protocol[S_contra, R_co]):
    """No keyword can be added to a function's own parameters, so beside `session=` only positions are checked."""

    @overload
    def __call__(
        self, workflow: Callable[Concatenate[Run, P], object], /, *args: P.args, **named: P.kwargs
    ) -> R_co: ...
    @overload
    def __call__(
        self, workflow: Callable[[Run, *Ts], object], /, *args: *Ts, session: S_contra, **named: object
    ) -> R_co: ...
    @overload
    def __call__(  # type: ignore[overload-cannot-match]  # it is, by a call with session=
        self, workflow: Callable[Concatenate[Run, ...], object], /, *, session: S_contra, **named: object
    ) -> R_co: ...
    @overload
    def __call__(
        self, workflow: Callable[Concatenate[Run, A, ...], object], a: A, /, *, session: S_contra, **named: object
    ) -> R_co: ...
    @overload
    def __call__(
        self,
        workflow: Callable[Concatenate[Run, A, B, ...], object],
        a: A,
        b: B,
        /,
        *,
        session: S_contra,
        **named: object,
    ) -> R_co: ...
    @overload
    def __call__(
        self,
        workflow: Callable[Concatenate[Run, A, B, C, ...], object],
        a: A,
        b: B,
        c: C,
        /,
        *,
        session: S_contra,
        **named: object,
    ) -> R_co: ...
