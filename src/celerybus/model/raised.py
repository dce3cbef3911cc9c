"""Reads what a handler raised. Any attribute of an error may run its own code, so nothing here trusts one."""

import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from types import TracebackType
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_READ = 10_000  # of the errors in a group or a chain


def safely(read: Callable[[], T], otherwise: T) -> T:
    try:
        return read()
    except BaseException:
        return otherwise


def is_a(error: BaseException, *kinds: type[BaseException]) -> bool:
    """Unlike `isinstance`, this never asks the error for its `__class__`."""
    return issubclass(type(error), kinds)


def _built_in(error: BaseException, name: str, of: type = BaseException) -> Any:
    """The interpreter's own field, whatever a subclass has put in its place."""
    return vars(of)[name].__get__(error)


def traceback_of(error: BaseException) -> TracebackType | None:
    found: TracebackType | None = _built_in(error, "__traceback__")
    return found


def members_of(error: BaseException) -> tuple[BaseException, ...]:
    """Empty, unless it is a group."""
    return _built_in(error, "exceptions", BaseExceptionGroup) if is_a(error, BaseExceptionGroup) else ()


def cause_of(error: BaseException, *, implicit_too: bool) -> BaseException | None:
    """What it was raised from or, with `implicit_too`, what was being handled when it was raised."""
    cause: BaseException | None = _built_in(error, "__cause__")
    return _built_in(error, "__context__") if cause is None and implicit_too else cause


def walk(error: BaseException, onward: Callable[[BaseException], list[BaseException]]) -> Iterator[BaseException]:
    """The error and those that it leads to, each once, however they loop."""

    def reached() -> Iterator[BaseException]:
        seen, pending = set(), [error]
        while pending:
            if id(each := pending.pop()) not in seen:
                seen.add(id(each))
                yield each
                pending += reversed(onward(each))

    return islice(reached(), _MOST_READ)


def message_of(error: BaseException) -> str:
    # The join makes plain text of a subclass of str.
    return safely(lambda: "".join([str(error), ""]), "(its message cannot be shown)")


def formatted(error: BaseException, frames: TracebackType | None) -> str:
    whole = safely(lambda: "".join(traceback.format_exception(type(error), error, frames)), None)
    if whole is not None:
        return whole
    lines = safely(lambda: "".join(traceback.format_tb(frames)), "")
    return f"Traceback (most recent call last):\n{lines}{type(error).__name__}: {message_of(error)}\n"
