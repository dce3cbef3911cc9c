"""Celery's own ways to run a worker."""

import pytest
from sqlalchemy import select

from celerybus.store import tables
from tests.faults.workload import (
    assert_effects,
    assert_no_attempt_was_spent,
    emit_numbers,
    steady,
    worked,
)
from tests.support.scenario import note

pytestmark = pytest.mark.slow


def ticking(bus):
    @bus.job(every=0.3)
    def tick(ctx):
        note("tick", due=ctx.scheduled_for.timestamp())


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_worker_with_an_embedded_beat_ticks(site, pool):
    site.deploy(ticking)
    worker = site.worker("-B", "-P", pool)
    ticks = [each["due"] for each in site.wait_for_notes("tick", 3)]
    assert len(set(ticks)) == len(ticks)
    assert worker.stop() == 0
    assert site.rows(select(tables.processes.c.role)) == []


def test_children_that_are_recycled_finish_their_async_work_first(site):
    bus = site.deploy(steady)
    worker = site.worker("--max-tasks-per-child", "2")
    emit_numbers(bus, "hold.async", [0])
    site.wait_for_notes("held_async")
    first = set(worker.children())
    for n in range(4):
        emit_numbers(bus, "work", [n])
        site.wait_until(lambda n=n: len(site.effects()) == 2 * (n + 1))
    site.open("go")
    site.settle()
    worker.wait_until(lambda: set(worker.children()) - first, 60, "a new child")
    assert len(site.notes("held_async")) == 1
    assert_effects(site, ["held_async 0", *worked(range(4))])
    assert_no_attempt_was_spent(site)
    assert "died or froze" not in worker.log


def test_an_autoscaled_pool_grows_for_our_work_and_shrinks_at_no_cost(site):
    bus = site.deploy(steady)
    worker = site.worker("--autoscale", "3,1", env={"AUTOSCALE_KEEPALIVE": "1"})
    emit_numbers(bus, "hold", range(3))
    assert len({each["pid"] for each in site.wait_for_notes("held", 3)}) == 3
    site.open("go")
    site.settle()
    worker.wait_until(lambda: len(worker.children()) < 3, 60, "the pool to shrink")
    emit_numbers(bus, "work", [0])
    site.settle()
    assert_effects(site, ["held 0", "held 1", "held 2", *worked([0])])
    assert_no_attempt_was_spent(site)
