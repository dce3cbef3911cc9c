"""Keeps what one call sets in Python's context, a tenant or the precision of decimals, from reaching the next."""

import decimal
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")

_SETTINGS = attrgetter("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")

# A framework that keeps state for each thread, as Django does, adds here what gives an async call its own.
async_scopes: list[Callable[[Awaitable[Any]], Awaitable[Any]]] = []


def scoped(call: Awaitable[T]) -> Awaitable[T]:
    for scope in async_scopes:
        call = scope(call)
    return call


def clean_context() -> Context:
    """A copy of the present one. The decimal context is changed in place, so that is copied too."""
    context = copy_context()
    context.run(decimal.setcontext, decimal.getcontext().copy())
    return context


def bare_context() -> Context:
    """For a thread that outlasts the task which starts it. It has only this thread's settings for decimals."""
    context = Context()
    context.run(decimal.setcontext, decimal.getcontext().copy())
    return context


def clean_contexts() -> Callable[[], Context]:
    """For many calls in a row. A decimal context that has the default settings is left out, to be made on demand."""
    if _SETTINGS(decimal.getcontext()) != _SETTINGS(decimal.DefaultContext):
        return clean_context
    template = Context()
    for variable, value in copy_context().items():
        if not isinstance(value, decimal.Context):
            template.run(variable.set, value)
    return template.copy
