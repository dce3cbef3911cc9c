"""A handler that overruns its time limit fails, commits nothing, and leaves the worker working, on every pool."""

import asyncio
import time
from contextlib import suppress

import pytest
from sqlalchemy import text

from tests.faults.workload import assert_effects
from tests.support.scenario import is_open, write

ENDLESS_QUERY = text("WITH RECURSIVE c (n) AS (SELECT 1 UNION ALL SELECT n FROM c) SELECT count(*) FROM c")


def overrunning(bus):
    def limited(function):
        return bus.subscriber(function.__name__, time_limit=1, max_retries=0)(function)

    @bus.subscriber("ping")
    def ping(event, ctx):
        write(ctx, f"ping after {event.data['after']}")

    @bus.subscriber("ping")
    async def ping_async(event, ctx):
        await write(ctx, f"async ping after {event.data['after']}")

    @limited
    def sleeping(event, ctx):
        time.sleep(4)
        write(ctx, "sleeping")

    @limited
    def spinning(event, ctx):
        write(ctx, "spinning")
        while True:
            with suppress(Exception):
                sum(range(1000))

    @limited
    def swallowing(event, ctx):
        while not is_open("swallowing"):
            with suppress(BaseException):
                while not is_open("swallowing"):
                    time.sleep(0.01)
        write(ctx, "swallowing")

    @limited
    def in_sql(event, ctx):
        write(ctx, "in_sql")
        ctx.session.execute(ENDLESS_QUERY)

    @limited
    async def awaiting(event, ctx):
        await write(ctx, "awaiting")
        await asyncio.Event().wait()

    @limited
    async def awaiting_sql(event, ctx):
        await write(ctx, "awaiting_sql")
        await ctx.session.execute(ENDLESS_QUERY)

    @limited
    async def blocking_the_loop(event, ctx):
        while True:
            time.sleep(0.01)


OVERRUNS = [
    "sleeping",
    "spinning",
    "swallowing",
    "in_sql",
    "awaiting",
    "awaiting_sql",
    "blocking_the_loop",
]


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_every_kind_of_overrun_meets_its_time_limit(site, pool):
    bus = site.deploy(overrunning)
    worker = site.worker("-P", pool)
    for name in OVERRUNS:
        bus.emit(name, {})
        site.wait_until(lambda name=name: site.attempts(name), 40, f"{name} to end")
        site.open(name)
        bus.emit("ping", {"after": name})
        site.settle(40)

    assert worker.stop() == 0
    endings = {name: [(each.outcome, str(each.detail)[:17]) for each in site.attempts(name)] for name in OVERRUNS}
    assert endings == {name: [("failed", "TimeLimitExceeded")] for name in OVERRUNS}
    assert_effects(site, [f"{kind} after {name}" for kind in ("ping", "async ping") for name in OVERRUNS])
    if not site.is_sqlite:
        assert not site.rows(text("SELECT 1 FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'WITH REC%'"))


def cut_short_in_sql(bus):
    @bus.subscriber("go", name="querying", time_limit=0.1, max_retries=0)
    async def querying(event, ctx):
        await ctx.session.execute(ENDLESS_QUERY)


@pytest.mark.slow
def test_an_async_call_that_ends_just_as_it_is_interrupted_leaves_its_process_alive(site):
    bus = site.deploy(cut_short_in_sql)
    worker = site.worker("-c", "1")
    for number in range(1, 11):
        bus.emit("go", {})
        site.wait_until(lambda number=number: len(site.attempts("querying")) == number, 30, "the time limit")

    assert worker.stop() == 0
    assert {each.outcome for each in site.attempts("querying")} == {"failed"}
