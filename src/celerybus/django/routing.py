"""Decides what `connections[alias]` is: within a handler's call, on any of its threads, that of its transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celerybus.context import Context, current
from celerybus.django.internals import Wrapper, intercept_connections
from celerybus.model.errors import BusError
from celerybus.workflows.signals import NeedsAFix

_instead: ContextVar[Callable[[str], Wrapper | None] | None] = ContextVar("celerybus connections", default=None)


def install() -> None:
    intercept_connections(_find)


@contextmanager
def outside_handler(find: Callable[[str], Wrapper | None]) -> Iterator[None]:
    """For code that must not join the transaction of the handler, if any, during whose call it runs."""
    handler, instead = current.set(None), _instead.set(find)
    try:
        yield
    finally:
        _instead.reset(instead)
        current.reset(handler)


def _find(alias: str) -> Wrapper | None:
    """None for the thread's own, as usual."""
    if (context := current.get()) is not None:
        return _transaction_of(context).wrapper_for(alias)
    instead = _instead.get()
    return instead and instead(alias)


def _transaction_of(context: Context) -> Any:
    if context._ended:  # its write would commit alone, though the call may have failed and will be made again
        raise BusError("This thread or task has outlived the handler that started it, so it cannot use the ORM.")
    try:
        if context._attempt.transaction is not None:
            return context._transaction()
        with context._attempt.lock:
            return context._transaction()
    except NeedsAFix:
        raise NeedsAFix("A workflow may use the ORM only in a step: the code between steps runs again.") from None
