"""Looks at the functions that users declare: whether they are async, and whether they can be called as they will be."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from celerybus.model.errors import BusError

# A wrapper that calls one of these runs its coroutine itself.
_RUNNERS = frozenset(
    {"async_to_sync", "run", "run_coroutine_threadsafe", "run_sync", "run_until_complete", "run_until_future"}
)


def is_async(function: Any) -> bool:
    """Through partials, decorators and objects. Where a wrapper hides it, the call's result shows it later."""
    if type(function) is FunctionType and not function.__dict__:  # the usual kind, asked about at each step
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    while not inspect.iscoroutinefunction(function):
        called = function if inspect.isroutine(function) else type(function).__call__
        if isinstance(function, partial):
            function = function.func
        elif inspect.iscoroutinefunction(called):
            break
        elif (
            _runs_coroutines(called)
            or (wrapped := getattr(function, "__wrapped__", getattr(called, "__wrapped__", None))) is None
        ):
            return False
        else:
            function = wrapped
    return True


def _runs_coroutines(wrapper: Any) -> bool:
    """Itself, or by a function of its module."""
    names = _names_in(wrapper)
    helpers = (getattr(wrapper, "__globals__", {}).get(name) for name in names)
    return not _RUNNERS.isdisjoint(names.union(*map(_names_in, filter(inspect.isfunction, helpers))))


def _names_in(function: Any) -> set[str]:
    return set(getattr(getattr(function, "__code__", None), "co_names", ()))


def check_signature(function: object, what: str, *parameters: str, inside_wrappers: bool = True) -> None:
    """`parameters` say what it is called with. Without `inside_wrappers`, a decorator may supply further ones."""
    if not callable(function):
        raise BusError(f"The {what} must be a function, not {function!r}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BusError(f"The {what} must not be a generator: its body would never run.")
    try:
        inspect.signature(function, follow_wrapped=inside_wrappers).bind(*parameters)
    except TypeError as error:
        raise BusError(f"The {what} must take ({', '.join(parameters)}): {error}.") from None


def checked_hook(hook: Callable[..., object], what: str, parameter: str) -> Callable[..., object]:
    check_signature(hook, what, parameter)
    if is_async(hook):
        raise BusError(f"The {what} must not be `async def`: it is not awaited.")
    return hook
