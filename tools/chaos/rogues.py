"""Subscribers that misbehave, in the same processes as the good ones. `books.ROGUES` says how each must end."""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

from sqlalchemy import text

from celerybus import Bus, Context, Event, PermanentError, Skip
from chaos import books, host
from chaos.traces import ON_SQLITE, call_out, effect, tenant

_LIBC_WITH_THE_GIL = ctypes.PyDLL(None)
_PAST_THE_TIMEOUT = host.TIMEOUT + 1

# The temporary table would swallow the effects of every later handler on this connection.
_SHADOW = "CREATE TEMPORARY TABLE effects (seq integer, what text, subject bigint, tenant text)"
_TENANT_ON_SQLITE = [_SHADOW, "PRAGMA query_only = ON"]
_TENANT_ON_POSTGRESQL = [
    _SHADOW,
    "SET chaos.tenant = 'setting'",
    "SET search_path = information_schema",
    "SET statement_timeout = '1s'",
    f"SET ROLE {host.GUEST}",
]
_SET_A_TENANT = [text(statement) for statement in (_TENANT_ON_SQLITE if ON_SQLITE else _TENANT_ON_POSTGRESQL)]

Write = Callable[[], Any]  # writes the handler's effect; in an async one it is awaited


class OddAttributes(Exception):
    def __getattr__(self, name: str) -> Any:
        raise KeyError(name)


class Unprintable(Exception):
    def __str__(self) -> str:
        raise RuntimeError("No text.")


class NoException(BaseException):
    pass


def holds_the_gil(ctx: Context, write: Write) -> None:
    _LIBC_WITH_THE_GIL.sleep(books.GIL_SECONDS)
    write()


def hangs_in_c(ctx: Context, write: Write) -> None:
    mutex = ctypes.create_string_buffer(64)
    _LIBC_WITH_THE_GIL.pthread_mutex_init(mutex, None)
    for _ in range(2):  # it waits for itself, and unlike a sleep no signal ends that
        _LIBC_WITH_THE_GIL.pthread_mutex_lock(mutex)


def hangs_on_a_thread(ctx: Context, write: Write) -> None:
    time.sleep(6)  # which nothing interrupts on a thread, so it is given up, and must then commit nothing
    write()


def ends_its_process(ctx: Context, write: Write) -> None:
    write()
    os._exit(3)


def exits(ctx: Context, write: Write) -> None:
    write()
    sys.exit(0)


async def exits_async(ctx: Context, write: Write) -> None:
    await write()
    sys.exit(0)


def raises_odd_attributes(ctx: Context, write: Write) -> None:
    write()
    raise OddAttributes


def raises_odd_text(ctx: Context, write: Write) -> None:
    write()
    raise ValueError("\x00 \ud800 %s \u201c" * 100_000) from Unprintable()


def raises_its_own_cause(ctx: Context, write: Write) -> None:
    write()
    error = Unprintable()
    raise error from error


def raises_no_exception(ctx: Context, write: Write) -> None:
    write()
    raise NoException


async def raises_cancelled(ctx: Context, write: Write) -> None:
    await write()
    raise asyncio.CancelledError


async def _raise_in_a_group(error: Exception) -> None:
    async def fail() -> None:
        raise error

    async with asyncio.TaskGroup() as group:
        group.create_task(fail())


async def fails_in_a_group(ctx: Context, write: Write) -> None:
    await write()
    await _raise_in_a_group(PermanentError("Declined."))


async def skips_in_a_group(ctx: Context, write: Write) -> None:
    await write()
    await _raise_in_a_group(Skip("Not for us."))


def sets_a_tenant(ctx: Context, write: Write) -> None:
    write()
    tenant.set("context")
    for statement in _SET_A_TENANT:
        ctx.session.execute(statement)


async def sets_a_tenant_async(ctx: Context, write: Write) -> None:
    await write()
    tenant.set("context")
    for statement in _SET_A_TENANT:
        await ctx.async_session.execute(statement)


def sets_a_local_schema(ctx: Context, write: Write) -> None:
    write()
    if not ON_SQLITE:
        ctx.session.execute(text("SET LOCAL search_path = information_schema"))
        ctx.session.execute(text(f"SET LOCAL ROLE {host.GUEST}"))
    ctx.emit("tenant.visited", {})


def turns_read_only(ctx: Context, write: Write) -> None:
    ctx.session.execute(text("PRAGMA query_only = ON" if ON_SQLITE else "SET TRANSACTION READ ONLY"))
    ctx.session.execute(text("SELECT 1"))


def idles_in_a_transaction(ctx: Context, write: Write) -> None:
    ctx.session.execute(text("SELECT 1"))
    time.sleep(_PAST_THE_TIMEOUT)
    write()


async def runs_a_slow_statement(ctx: Context, write: Write) -> None:
    if not ON_SQLITE:
        await ctx.async_session.execute(text(f"SELECT pg_sleep({_PAST_THE_TIMEOUT})"))
    await write()


def subscribe(bus: Bus) -> None:
    for name in books.ROGUES:
        options: dict[str, Any] = {"time_limit": 2} if name.startswith("hangs_") else {}
        if name == "hangs_on_a_thread":
            options["threads"] = 2
        if books.fate_of(name, managed=True).ending == "failed":
            options["max_retries"] = 1
        bus.subscriber(f"rogue.{name}", name=name, **options)(_as_subscriber(name, globals()[name]))


def _as_subscriber(name: str, rogue: Callable[[Context, Write], Any]) -> Callable[[Event[Any], Context], Any]:
    def subscriber(event: Event[Any], ctx: Context) -> Any:
        order = event.data["id"]
        call_out(name, order, event.id, ctx.idempotency_key)
        return rogue(ctx, lambda: ctx.session.execute(*effect(name, order)))

    async def async_subscriber(event: Event[Any], ctx: Context) -> None:
        await subscriber(event, ctx)

    return async_subscriber if iscoroutinefunction(rogue) else subscriber
