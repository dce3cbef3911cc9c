"""An async subscriber's deliveries run side by side, on one lasting loop, within bounds."""

import asyncio
import os
import signal

import pytest
from sqlalchemy import select

from celerybus.engine.executor.calls import CALLS_AT_ONCE
from tests.support.scenario import first_time, is_open, note, write


async def wait_at(gate):
    while not is_open(gate):
        await asyncio.sleep(0.05)


def awaiting(bus):
    @bus.subscriber("call.made")
    async def call(event, ctx):
        note("began", loop=id(asyncio.get_running_loop()))
        await wait_at("calls")

    @bus.subscriber("row.held")
    async def hold_a_connection(event, ctx):
        await ctx.session.execute(select(1))
        note("holds")
        await wait_at("connections")

    @bus.subscriber("row.added")
    async def add(event, ctx):
        await asyncio.sleep(0.01)
        await write(ctx, event.data["number"])
        if event.data["number"] == 70 and first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    @bus.subscriber("gap.left")
    async def gap(event, ctx):
        if event.data["waits"]:
            await wait_at("gap")

    @bus.subscriber("ping.sent")
    def ping(event, ctx):
        note("ping")


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(awaiting)
    shared_site.worker(concurrency=1)
    return shared_site


def test_a_call_that_still_runs_is_not_recorded_with_those_around_it(site):
    site.bus.emit_many([("gap.left", {"waits": waits}) for waits in (False, True, False)])
    site.wait_until(lambda: len(site.attempts("gap")) == 2)
    assert len(site.deliveries("gap")) == 1

    site.open("gap")
    site.settle()
    assert site.outcomes("gap") == ["done"] * 3


def test_deliveries_run_together_up_to_the_bound_and_hold_no_process(site):
    site.bus.emit_many([("call.made", {})] * (CALLS_AT_ONCE + 50))
    site.wait_for_notes("began", CALLS_AT_ONCE)
    site.bus.emit("ping.sent", priority=1000)
    site.wait_for_notes("ping")
    assert len(site.notes("began")) == CALLS_AT_ONCE

    site.open("calls")
    site.settle()
    assert site.outcomes("call") == ["done"] * (CALLS_AT_ONCE + 50)
    assert len({(run["pid"], run["loop"]) for run in site.notes("began")}) == 1


def test_a_subscriber_that_hangs_with_connections_takes_only_its_share_and_a_kill_doubles_nothing(site):
    site.bus.emit_many([("row.held", {})] * 30)
    site.wait_for_notes("holds", 4)
    site.bus.emit_many([("row.added", {"number": n}) for n in range(20)])
    site.wait_until(lambda: len(site.effects()) == 20)
    assert len(site.notes("holds")) == 4

    site.open("connections")
    site.bus.emit_many([("row.added", {"number": n}) for n in range(20, 150)])
    site.settle()
    assert sorted(map(int, site.effects())) == list(range(150))
