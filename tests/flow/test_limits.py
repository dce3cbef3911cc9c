"""`concurrency=`, `rate_limit=` and pausing hold across workers, and waiting costs nothing."""

import asyncio
import os
import signal
import time
from bisect import bisect_left

import pytest
from sqlalchemy import text, update

from celerybus.store import tables
from tests.support.scenario import first_time, most_at_once, note, wait_at


def limited(bus):
    @bus.subscriber("call.made", concurrency=2)
    def two_at_once(event, ctx):
        began = time.time()
        if event.data.get("kills") and first_time("concurrency"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        note("called", began=began, number=event.data["number"])

    @bus.subscriber("call.single", concurrency=1)
    def one_at_once(event, ctx):
        began = time.time()
        if event.data.get("hangs"):
            if ctx.session.get_bind().dialect.name == "postgresql":  # where a change to its row would fail the call
                ctx.session.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1"))
            note("hangs")
            wait_at("single")
        note("single", began=began)

    @bus.subscriber("call.awaited", concurrency=5)
    async def five_at_once(event, ctx):
        began = time.time()
        await asyncio.sleep(0.1)
        note("awaited", began=began)

    @bus.subscriber("call.metered", rate_limit="10/s")
    def metered(event, ctx):
        if event.data.get("kills") and first_time("rate"):
            os.kill(os.getpid(), signal.SIGKILL)
        note("metered", number=event.data["number"])

    @bus.batch_subscriber("row.metered", size=16, rate_limit="4/s", max_retries=0)
    def metered_batches(events, ctx):
        note("batch")
        if any(event.data["number"] == 11 for event in events):
            raise ValueError

    @bus.subscriber("call.rationed", rate_limit="3/h")
    def rationed(event, ctx):
        note("rationed")

    @bus.subscriber(["ping.sent", "call.paused"])
    def pinged(event, ctx):
        note(event.name)

    @bus.subscriber("call.paused")
    def pausable(event, ctx):
        note("resumed")


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(limited)
    shared_site.workers(2)
    return shared_site


def test_a_slow_call_keeps_its_place_after_its_slice_has_given_back_the_rest(site):
    site.bus.emit_many([("call.single", {"hangs": n == 150}) for n in range(300)])
    site.wait_for_notes("hangs")
    site.wait_until(lambda: sum(row.claim is not None for row in site.deliveries("one_at_once")) == 1)
    site.bus.emit("call.single", {})
    site.wait_until(lambda: len(site.deliveries("one_at_once")) == 151 and not site.count(tables.wake_ups))
    assert len(site.notes("single")) == 150

    site.open("single")
    site.settle()
    assert site.outcomes("one_at_once") == ["done"] * 301
    assert most_at_once(site.notes("single")) == 1


def test_concurrency_holds_across_workers_and_a_killed_call_frees_its_place(site):
    site.bus.emit_many([("call.made", {"number": n, "kills": n == 10}) for n in range(40)])
    site.settle()

    assert {run["number"] for run in site.notes("called")} == set(range(40))
    assert most_at_once(site.notes("called")) == 2
    assert set(site.outcomes("two_at_once")) <= {"done", "crashed"}


def test_concurrency_counts_each_call_of_an_async_subscriber(site):
    site.bus.emit_many([("call.awaited", {})] * 30)
    site.settle()

    assert most_at_once(site.notes("awaited")) == 5
    assert site.outcomes("five_at_once") == ["done"] * 30


def test_a_rate_holds_across_workers_and_a_kill(site):
    began = time.time()
    site.bus.emit_many([("call.metered", {"number": n, "kills": n == 15}) for n in range(35)])
    site.settle()

    times = sorted(run["at"] for run in site.notes("metered"))
    assert {run["number"] for run in site.notes("metered")} == set(range(35))
    # A call starts some time after its claim, so only the count since a known start is exact.
    for second in (1, 2, 3):
        assert bisect_left(times, began + second) <= 10 * second
    assert set(site.outcomes("metered")) <= {"done", "crashed"}


def test_the_halves_of_a_failing_batch_keep_to_the_rate_too(site):
    began = time.time()
    site.bus.emit_many([("row.metered", {"number": n}) for n in range(16)])
    site.settle()

    assert sum(call["at"] < began + 1 for call in site.notes("batch")) <= 4
    assert sorted(site.outcomes("metered_batches")) == [*["done"] * 15, "failed"]
    assert len(site.notes("batch")) == 9  # no half is tried twice, whichever processes make the calls


def test_a_paused_subscriber_loses_nothing_and_stops_no_other(site):
    def set_paused(paused):
        with site.engine.begin() as connection:
            connection.execute(
                update(tables.handlers).where(tables.handlers.c.name == "pausable").values(paused=paused)
            )

    set_paused(True)
    site.bus.emit_many([("call.paused", {})] * 5)
    site.wait_until(lambda: len(site.attempts("pinged")) == 5)
    assert not site.notes("resumed")

    set_paused(False)
    site.settle()
    assert site.outcomes("pausable") == ["done"] * 5


def test_work_that_waits_for_its_rate_holds_no_process_and_spends_no_attempt(site):
    site.bus.emit_many([("call.rationed", {})] * 20)
    site.wait_until(lambda: len(site.attempts("rationed")) == 3)
    site.bus.emit("ping.sent")
    site.wait_for_notes("ping.sent")

    assert len(site.notes("rationed")) == 3
    assert [(each.claim, each.failures) for each in site.deliveries("rationed")] == [(None, 0)] * 17
