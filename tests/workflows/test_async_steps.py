"""An `async def` step holds no pool process."""

import asyncio
import os
import signal

import pytest

from celerybus import PermanentError
from tests.support.scenario import first_time, is_open, note, write

flows = {}


def with_async_steps(bus):
    def reserve(ctx, order: str) -> str:
        write(ctx, f"reserved {order}")
        return order

    def release(ctx, order: str):
        write(ctx, f"released {order}")

    async def charge(ctx, order: str) -> str:
        note("charging", order=order)
        while not is_open(order[0]):
            await asyncio.sleep(0.02)
        await write(ctx, f"charged {order}")
        if order.endswith("killed") and first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        return order

    async def refund(ctx, order: str):
        await write(ctx, f"refunded {order}")

    def ship(ctx, order: str):
        if order.endswith("lost"):
            raise PermanentError("no parcel")
        write(ctx, f"shipped {order}")

    async def decline(ctx):
        note("declining")
        raise ConnectionError

    def check_out(run, order: str):
        run.step(reserve, order, compensate=release)
        run.step(charge, order, compensate=refund)
        if order.endswith("declined"):
            run.step(decline, max_retries=1)
        run.step(ship, order)

    flows["hurried"] = bus.workflow(name="hurried")(
        lambda run, order: run.step(charge, order, time_limit=0.2, max_retries=0)
    )
    flows["rated"] = bus.workflow(name="rated", rate_limit="1/h")(lambda run, order: check_out(run, order))
    flows["plain"] = bus.workflow(name="plain")(lambda run, order: check_out(run, order))
    flows["limited"] = bus.workflow(name="limited", concurrency=3)(lambda run, order: check_out(run, order))


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(with_async_steps)
    shared_site.worker(concurrency=1)
    return shared_site


def effects_of(site, order):
    return [each.split()[0] for each in site.effects() if each.split()[1] == order]


def charging(site, group):
    return [each for each in site.notes("charging") if each["order"][0] == group]


def test_one_process_awaits_the_steps_of_many_runs_and_each_step_happens_once(site):
    for number in range(6):
        site.bus.start(flows["plain"], f"a{number}")
    site.wait_until(lambda: len(charging(site, "a")) == 6)
    site.open("a")
    site.settle()

    assert [effects_of(site, f"a{number}") for number in range(6)] == [["reserved", "charged", "shipped"]] * 6
    assert len(charging(site, "a")) == 6


def test_such_runs_still_count_under_a_concurrency_limit(site):
    for number in range(6):
        site.bus.start(flows["limited"], f"b{number}")
    site.wait_until(lambda: len(charging(site, "b")) == 3)
    site.bus.start(flows["plain"], "c")
    site.open("c")
    site.wait_until(lambda: "shipped c" in site.effects())
    assert len(charging(site, "b")) == 3

    site.open("b")
    site.settle()
    assert len(charging(site, "b")) == 6


@pytest.mark.parametrize("order", ["d-lost", "d-declined"])
def test_sync_and_async_compensations_undo_a_run_in_order(site, order):
    site.open("d")
    site.bus.start(flows["plain"], order)
    site.settle()
    assert effects_of(site, order) == ["reserved", "charged", "refunded", "released"]
    assert len(site.notes("declining")) == (2 if order == "d-declined" else 0)


@pytest.mark.parametrize(("flow", "order"), [("plain", "e-killed"), ("rated", "e-rated")])
def test_a_run_finishes_after_a_kill_on_the_loop_and_on_one_call_of_its_rate(site, flow, order):
    site.open("e")
    site.bus.start(flows[flow], order)
    site.settle()
    assert effects_of(site, order) == ["reserved", "charged", "shipped"]


def test_a_step_on_the_loop_is_cancelled_at_its_time_limit(site):
    site.bus.start(flows["hurried"], "f")
    site.settle()
    assert "TimeLimitExceeded" in site.attempts("hurried")[-1].detail
    assert effects_of(site, "f") == []
