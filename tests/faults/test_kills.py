"""Any process may be killed at any moment."""

import asyncio
import os
import signal

import pytest

from celerybus.store.crashes import MAX_CRASHES
from tests.faults.workload import assert_effects, emit_numbers, steady, worked
from tests.support.scenario import note, write


@pytest.mark.slow
def test_work_outlives_kill_9_of_idle_children_of_its_own_child_and_of_the_whole_worker(site):
    bus = site.deploy(steady)
    worker = site.worker()
    idle = worker.children()
    for pid in idle:
        os.kill(pid, signal.SIGKILL)
    worker.wait_until(lambda: len(set(worker.children()) - set(idle)) == 2, what="new children")
    emit_numbers(bus, "hold.written", [1])
    os.kill(site.wait_for_notes("held_written")[0]["pid"], signal.SIGKILL)

    site.wait_for_notes("held_written", 2)
    worker.kill()
    assert site.effects() == []

    emit_numbers(bus, "work", range(20))
    site.open("go")
    site.worker()
    site.settle()
    assert_effects(site, ["held_written 1", *worked(range(20))])
    assert site.outcomes("held_written") == ["crashed", "crashed", "done"]
    assert [each["attempt"] for each in site.notes("held_written")] == [1, 2, 3]


@pytest.mark.slow
def test_another_worker_takes_over_sync_and_async_deliveries_when_only_the_parent_is_killed(site):
    bus = site.deploy(steady)
    doomed = site.worker()
    emit_numbers(bus, "hold.async", range(5))
    site.wait_for_notes("held_async", 5)
    emit_numbers(bus, "hold", [1])
    site.wait_for_notes("held")
    site.worker()

    doomed.signal(signal.SIGKILL)
    site.wait_until(lambda: not doomed.family(), what="the orphans to end")
    first, second = site.wait_for_notes("held", 2)
    site.open("go")
    site.settle()
    assert first["key"] == second["key"]
    assert_effects(site, ["held 1", *(f"held_async {n}" for n in range(5))])


def deadly(bus):
    def maybe_die(event):
        if event.data["n"] == 30:
            note("died")
            os.kill(os.getpid(), signal.SIGKILL)

    @bus.subscriber("sync")
    def in_turn(event, ctx):
        maybe_die(event)
        write(ctx, event.data["n"])

    @bus.subscriber("async")
    async def side_by_side(event, ctx):
        await asyncio.sleep(0.01)
        maybe_die(event)
        await write(ctx, event.data["n"])

    @bus.batch_subscriber("batch", size=20)
    def together(events, ctx):
        for event in events:
            maybe_die(event)
            write(ctx, event.data["n"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sync", "async", "batch"])
def test_a_delivery_that_kills_its_process_fails_after_a_few_crashes_and_its_neighbours_finish(production, name):
    site = production
    emit_numbers(site.deploy(deadly), name, range(60))
    site.worker()
    site.settle(timeout=150)

    assert_effects(site, [str(n) for n in range(60) if n != 30])
    (failed,) = site.deliveries()
    assert "crashed" in failed.error
    assert {each.subject for each in site.attempts() if each.outcome != "done"} == {failed.subject}
    assert MAX_CRASHES <= len(site.notes("died")) <= MAX_CRASHES + 3
