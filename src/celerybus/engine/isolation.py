"""Keeps what one call sets in Python's context from reaching the next."""

import decimal
from contextvars import Context, copy_context


def clean_context() -> Context:
    """What a call sets in it, a tenant or the precision of decimals, is gone when the call ends."""
    context = copy_context()
    context.run(decimal.setcontext, decimal.getcontext().copy())
    return context
