"""Whatever a handler raises or does, its attempt is recorded and counts, and the next handler starts clean."""

import asyncio
import decimal
import functools
import os
import subprocess
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

import httpx
import pytest

from celerybus import PermanentError, RetryLater, Skip
from celerybus.model.outcomes import leaves_doubt
from tests.support.scenario import first_time, note, write

tenant = ContextVar("tenant", default=None)


class LooksUp(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Hostile(Exception):
    def __getattribute__(self, name):
        raise SystemExit

    __str__ = __repr__ = __bool__ = __hash__ = __eq__ = lambda *_: sys.exit()


class Falsy(Exception):
    def __len__(self):
        return 0


@dataclass(frozen=True)
class Frozen(Exception):
    code: int = 402


class WaitsBadly(Exception):
    retry_after = float("nan")


def its_own_cause():
    error = ValueError("round and round")
    error.__cause__ = error.__context__ = error
    return error


def deeply_grouped():
    error = ValueError("at the bottom")
    for _ in range(2000):
        error = ExceptionGroup("", [error])
    return error


ERRORS = {
    "looks_up": LooksUp,
    "hostile": Hostile,
    "falsy": Falsy,
    "frozen": Frozen,
    "waits_badly": WaitsBadly,
    "its_own_cause": its_own_cause,
    "deeply_grouped": deeply_grouped,
    "unstorable": lambda: ValueError("\0 \udc80 \N{RIGHT SINGLE QUOTATION MARK}" + "x" * 5_000_000),
    "exit": SystemExit,
    "interrupt": KeyboardInterrupt,
    "generator_exit": GeneratorExit,
    "stop_iteration": StopIteration,
    "cancelled": asyncio.CancelledError,
}
GROUPS = {
    "skip": ([Skip("nothing to do")], [("skipped", "nothing to do")]),
    "permanent": ([PermanentError("no")], [("failed", "PermanentError: no")]),
    "wanted": ([ConnectionError()], [("retrying", "ConnectionError"), ("failed", "ConnectionError")]),
    "unwanted": ([KeyError(1)], [("failed", "KeyError: 1")]),
    "skip_and_error": ([Skip("a"), ConnectionError()], [(end, "a; ConnectionError") for end in ("retrying", "failed")]),
    "error_and_permanent": ([ConnectionError(), PermanentError()], [("failed", "ConnectionError; PermanentError")]),
}


async def in_a_group(*errors):
    async def fail(error):
        raise error

    async with asyncio.TaskGroup() as group:
        for error in errors:
            group.create_task(fail(error))


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def blocking(function):
    @functools.wraps(function)
    def wrapper(*args):
        return asyncio.run(function(*args))

    return wrapper


async def push(name, event, ctx):
    await asyncio.sleep(0)
    await write(ctx, name)


async def push_without_a_session(name, event, ctx):
    write(ctx, name)


class Pusher:
    async def __call__(self, name, event, ctx):
        await push(name, event, ctx)


WRAPPED = {
    "partial_of_decorated": functools.partial(passing_on(push), "partial_of_decorated"),
    "partial_of_object": functools.partial(Pusher(), "partial_of_object"),
    "made_blocking": blocking(functools.partial(push_without_a_session, "made_blocking")),
    "hidden": lambda event, ctx: push("hidden", event, ctx),
}


def misbehaving(bus):
    @bus.on_failure
    def exits_too(failure):
        note("hook", name=failure.name, error=type(failure.error).__name__)
        sys.exit()

    @bus.subscriber("raise", max_retries=1)
    def raises(event, ctx):
        note("raises", kind=event.data["kind"])
        write(ctx, "never")
        raise ERRORS[event.data["kind"]]()

    @bus.subscriber("raise", max_retries=1)
    async def raises_async(event, ctx):
        note("raises_async", kind=event.data["kind"])
        await write(ctx, "never")
        raise ERRORS[event.data["kind"]]()

    async def raising_step(ctx, kind):
        note("raises_in_a_step", kind=kind)
        raise ERRORS[kind]()

    @bus.workflow(max_retries=1)
    def stepping(run, kind: str):
        run.step(raising_step, kind)

    bus.subscriber("raise", name="starts")(lambda event, ctx: ctx.start(stepping, event.data["kind"]))

    for name, (errors, _) in GROUPS.items():
        grouped = functools.partial(lambda errors, event, ctx: in_a_group(*errors), errors)
        bus.subscriber("group", name=name, max_retries=1, autoretry_for=ConnectionError)(grouped)

    @bus.subscriber("group.later", max_retries=0)
    async def later(event, ctx):
        if first_time("later"):
            await in_a_group(RetryLater(timedelta(milliseconds=10)))

    @bus.subscriber("wreck", max_retries=0)
    async def wrecks_the_loop(event, ctx):
        if event.data["how"] == "stop":
            asyncio.get_running_loop().stop()
        else:
            await in_a_group(SystemExit())

    @bus.subscriber("fork")
    def forks(event, ctx):
        if (child := os.fork()) == 0:
            raise SystemExit
        write(ctx, f"forked {os.waitpid(child, 0)[1]}")

    def leave_a_mess(name):
        note(name, tenant=tenant.get(), precision=decimal.getcontext().prec)
        tenant.set("acme")
        decimal.getcontext().prec = 2

    decimal.getcontext()  # as any use of a Decimal at import does
    bus.subscriber("mess", name="messy")(lambda event, ctx: leave_a_mess("mess"))

    @bus.subscriber("mess", concurrency=1)
    async def messy_async(event, ctx):
        leave_a_mess("mess")

    @bus.workflow()
    def messy_steps(run):
        for _ in range(2):
            run.step(lambda ctx: leave_a_mess("mess"))

    bus.subscriber("mess", name="starts_a_mess")(lambda event, ctx: ctx.start(messy_steps))
    for name, function in WRAPPED.items():
        bus.subscriber("wrapped", name=name, max_retries=0)(function)


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(misbehaving)
    worker = shared_site.worker(concurrency=1)
    children = worker.children()
    yield shared_site
    assert worker.children() == children


def run(site, *events):
    site.bus.emit_many(events)
    site.settle()


def test_no_error_object_escapes_being_recorded_and_counted(site):
    run(site, *[("raise", {"kind": kind}) for kind in ERRORS])
    for name in ("raises", "raises_async", "raises_in_a_step"):
        assert sorted(each["kind"] for each in site.notes(name)) == sorted([*ERRORS] * 2), name
    for name, last in (("raises", "failed"), ("raises_async", "failed"), ("stepping", "undone")):
        assert sorted(site.outcomes(name)) == sorted(["retrying", last] * len(ERRORS))
    assert "never" not in site.effects()
    assert "ValueError: at the bottom" in {each.detail for each in site.attempts("raises")}
    site.wait_until(lambda: sum(each["name"] == "raises" for each in site.notes("hook")) == 2 * len(ERRORS))
    assert "Falsy" in {each["error"] for each in site.notes("hook")}


def test_a_group_is_judged_and_shown_by_what_is_inside(site):
    run(site, ("group", {}), ("group.later", {}))
    found = {name: [(each.outcome, each.detail) for each in site.attempts(name)] for name in GROUPS}
    assert found == {name: endings for name, (_, endings) in GROUPS.items()}
    assert site.outcomes("later") == ["postponed", "done"]


def test_the_event_loop_outlives_a_stop_and_a_tasks_exit(site):
    for how in ("stop", "exit", "stop"):
        run(site, ("wreck", {"how": how}))
    assert site.outcomes("wrecks_the_loop") == ["done", "failed", "done"]


def test_a_handlers_forked_child_does_not_go_on_as_a_worker(site):
    run(site, ("fork", {}))
    assert (site.outcomes("forks"), site.effects().count("forked 0")) == (["done"], 1)


def test_context_variables_and_the_precision_of_decimals_reach_no_other_call(site):
    run(site, *[("mess", {})] * 3)
    assert [(each["tenant"], each["precision"]) for each in site.notes("mess")] == [(None, 28)] * 12


def test_partials_and_wrappers_of_async_functions_run_and_commit(site):
    run(site, ("wrapped", {}))
    assert {name: site.outcomes(name) for name in WRAPPED} == {name: ["done"] for name in WRAPPED}
    assert sorted(each for each in site.effects() if each in WRAPPED) == sorted(WRAPPED)


def behind(error, cause=None, context=None):
    error.__cause__, error.__context__ = cause, context
    return error


@pytest.mark.parametrize(
    ("error", "doubt"),
    [
        (httpx.ReadTimeout(""), True),
        (httpx.RemoteProtocolError("the server hung up"), True),
        (ConnectionResetError(), True),
        (subprocess.TimeoutExpired("charge", 5), True),
        (behind(OSError("an SDK's wrapper"), context=TimeoutError()), True),
        (ExceptionGroup("", [PermanentError(), TimeoutError()]), True),
        (behind(PermanentError(), cause=TimeoutError()), True),
        (behind(PermanentError("we asked again, and it was declined"), context=TimeoutError()), False),
        (behind(httpx.ConnectTimeout(""), cause=TimeoutError()), False),
        (ConnectionRefusedError(), False),
        (its_own_cause(), False),
    ],
    ids=lambda each: type(each).__name__,
)
def test_doubt_is_found_behind_wrappers_and_only_where_the_provider_was_asked(error, doubt):
    assert leaves_doubt(error) is doubt
