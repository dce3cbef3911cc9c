"""Workflows, sends and pages on a real worker: kill -9 in the middle of each, and limits across its processes."""

import asyncio
import os
import signal
import time
from decimal import Decimal
from itertools import accumulate

import pytest
from sqlalchemy import select

from celerybus import PermanentError
from celerybus.operations import Operations
from celerybus.store import tables
from tests.schedules.catalogue import Brand, fill
from tests.support.scenario import first_time, note, wait_at, write


def die_once(what):
    if first_time(what):
        os.kill(os.getpid(), signal.SIGKILL)


def reserve(ctx) -> Decimal:
    write(ctx, "reserved")
    return Decimal("1.10")


def release(ctx, amount):
    write(ctx, f"released {amount!r}")


def capture(ctx, amount):
    note("capture", key=ctx.idempotency_key)
    write(ctx, f"captured {amount!r}")
    die_once("capture")


async def refund(ctx, _):
    note("refund", key=ctx.idempotency_key)
    await write(ctx, "refunded")
    die_once("refund")


def ship(ctx):
    note("ship")
    raise PermanentError("no carrier")


def fulfil(run):
    run.step(capture, run.step(reserve, compensate=release), compensate=refund)
    run.step(ship)


def busy(what):
    note(what, change=1)
    wait_at(what)
    time.sleep(0.05)
    note(what, change=-1)


def one_at_a_time(run):
    run.step(lambda ctx: busy("one_at_a_time"))


def metered(run):
    run.step(lambda ctx: note("metered"))


def scenario(bus):
    bus.workflow(fulfil)
    bus.workflow(concurrency=1)(one_at_a_time)
    bus.workflow(rate_limit="4/s")(metered)
    bus.add_channel("single", lambda notification: busy("single"), concurrency=1)
    bus.add_channel("slow", lambda notification: note("slow"), rate_limit="4/s")

    @bus.channel("pairs", concurrency=2)
    async def pairs(notification):
        await asyncio.to_thread(busy, "pairs")

    @bus.channel("fatal")
    def fatal(notification):
        note("send", key=notification.idempotency_key, doubtful=notification.doubtful)
        die_once("send")

    @bus.job("@daily")
    def visit(ctx):
        for page in ctx.pages(select(Brand), size=3):
            note("page", first=page[0].id)
            for brand in page:
                brand.visits += 1
            ctx.session.commit()
            if page[0].id == 4:
                die_once("page")


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(scenario)
    fill(shared_site)
    shared_site.worker()
    return shared_site


def test_a_run_killed_in_a_step_and_in_a_compensation_resumes_there_with_the_same_key(site):
    site.bus.start(fulfil)
    site.settle()
    assert site.effects() == ["reserved", "captured Decimal('1.10')", "refunded", "released Decimal('1.10')"]
    assert site.outcomes("fulfil") == ["crashed", "crashed", "undone"]
    for what in ("capture", "refund"):
        first, second = site.notes(what)
        assert first["key"] == second["key"]
    assert len(site.notes("ship")) == 1


def test_a_kill_while_the_provider_has_a_send_resends_with_the_same_key_and_shows_the_doubt(site):
    site.bus.notify(to="ada", channel="fatal", template="thanks")
    site.settle()
    (entry,) = site.bus.notifications(channel="fatal")
    assert [(each["key"], each["doubtful"]) for each in site.notes("send")] == [(entry.id, False), (entry.id, True)]
    assert (entry.status, entry.attempts, entry.doubtful) == ("sent", 2, True)


def test_a_job_killed_in_a_page_resumes_at_that_page(site):
    Operations(site.bus).trigger("visit")
    site.settle()
    assert [each["first"] for each in site.notes("page")] == [1, 4, 4, 7, 10]
    assert site.rows(select(Brand.visits)) == [(1,)] * 10
    assert site.rows(select(tables.ticks.c.status)) == [("succeeded",)]


def test_concurrency_holds_for_workflows_and_channels(site):
    limits = {"one_at_a_time": 1, "single": 1, "pairs": 2}
    with site.session() as session, session.begin():
        for _ in range(8):
            site.bus.start(one_at_a_time, session=session)
            for channel in ("single", "pairs"):
                site.bus.notify(to="ada", channel=channel, template="thanks", session=session)
    site.open("one_at_a_time")
    site.open("single")
    site.wait_for_notes("pairs", 2)
    site.open("pairs")
    site.settle()
    for name, limit in limits.items():
        assert max(accumulate(each["change"] for each in site.notes(name))) == limit
        assert site.outcomes(name) == ["done"] * 8


def test_a_rate_limit_holds_for_workflows_and_channels_and_spends_no_attempt(site):
    began = time.time()
    with site.session() as session, session.begin():
        for _ in range(9):
            site.bus.start(metered, session=session)
            site.bus.notify(to="ada", channel="slow", template="thanks", session=session)
    site.settle()
    for name in ("metered", "slow"):
        moments = sorted(each["at"] - began for each in site.notes(name))
        assert all(moment > place // 4 - 0.01 for place, moment in enumerate(moments))
        assert site.outcomes(name) == ["done"] * 9
