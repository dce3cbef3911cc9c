"""For type checkers only: `ctx.session`, whose kind depends on whether the handler is `def` or `async def`."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self, TypeVar, TypeVarTuple, overload

from sqlalchemy import Executable, Result, ScalarResult
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.sql.selectable import TypedReturnsRows

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

if TYPE_CHECKING:

    class _MayBeAwaited:
        def __await__(self) -> Generator[Any, None, Self]: ...

    class _Result(Result[*Ts], _MayBeAwaited): ...

    class _Scalars(ScalarResult[T], _MayBeAwaited): ...

    class Unchecked(_MayBeAwaited, Any):  # type: ignore[misc]
        """No type is both a user's model and an awaitable. Unlike a plain Any, strict mode lets this be returned."""

        def __getattr__(self, name: str) -> "Unchecked": ...

    class EitherSession(Session, AsyncSession):  # type: ignore[misc]
        """It passes for both, and what an AsyncSession would have awaited may be."""

        @overload  # type: ignore[override, no-overload-impl]
        def execute(self, statement: TypedReturnsRows[*Ts], params: Any = None, **how: Any) -> _Result[*Ts]: ...
        @overload
        def execute(self, statement: Executable, params: Any = None, **how: Any) -> _Result[*tuple[Any, ...]]: ...

        @overload  # type: ignore[override, no-overload-impl]
        def scalars(self, statement: TypedReturnsRows[T], params: Any = None, **how: Any) -> _Scalars[T]: ...
        @overload
        def scalars(self, statement: Executable, params: Any = None, **how: Any) -> _Scalars[Any]: ...

        begin: Callable[..., Unchecked]
        begin_nested: Callable[..., Unchecked]
        close: Callable[..., Any]
        commit: Callable[..., Any]
        connection: Callable[..., Unchecked]
        delete: Callable[..., Any]
        delete_all: Callable[..., Any]
        flush: Callable[..., Any]
        get: Callable[..., Unchecked]
        get_one: Callable[..., Unchecked]
        invalidate: Callable[..., Any]
        merge: Callable[..., Unchecked]
        merge_all: Callable[..., Unchecked]
        refresh: Callable[..., Any]
        reset: Callable[..., Any]
        rollback: Callable[..., Any]
        scalar: Callable[..., Unchecked]
