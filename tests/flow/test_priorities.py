"""The most important work goes next, and a slow subscriber hurts only itself."""

import time

import pytest
from sqlalchemy import text

from celerybus import Priority, RetryLater
from celerybus.store import locks
from tests.support.scenario import is_open, note, wait_at

LEVELS = list(Priority)


def levels(bus):
    for level in LEVELS:
        bus.subscriber(f"work.{level.name}", name=level.name)(lambda event, ctx: note("ran", priority=event.priority))

    @bus.subscriber("backlog.grew")
    def backlog(event, ctx):
        if event.data.get("retries") and not is_open("due"):
            raise RetryLater(0.3)
        time.sleep(0.005)
        note("ran", priority=event.priority)

    @bus.subscriber(["order.synced", "stock.synced"])
    def erp(event, ctx):
        note("erp")
        wait_at("erp")

    @bus.subscriber("stock.synced")
    def warehouse(event, ctx):
        note("warehouse")
        wait_at("erp")


def ran(site):
    return [run["priority"] for run in site.notes("ran")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [(), ("-Q", ",".join(level.queue for level in reversed(LEVELS)))], ids=["plain", "-Q"]
)
def test_five_preloaded_levels_run_in_order(site, flags):
    bus = site.deploy(levels)
    for level in reversed(LEVELS):
        bus.emit_many([(f"work.{level.name}", {})] * 300, priority=level)
    for priority in (90, 70, 80):  # within a level, the number orders a subscriber's deliveries
        bus.emit("work.DEFAULT", priority=priority)
    site.worker(*flags, concurrency=1, env={"PYTHONHASHSEED": str(len(flags))})
    site.settle()

    assert ran(site) == sorted([*LEVELS * 300, 70, 80, 90])


@pytest.mark.slow
def test_a_critical_event_overtakes_500_low_retries_that_have_fallen_due(site):
    bus = site.deploy(levels)
    bus.emit_many([("backlog.grew", {"retries": True})] * 500, priority=Priority.LOW)
    site.worker(concurrency=1)
    site.wait_until(lambda: len({attempt.subject for attempt in site.attempts()}) == 500)
    site.open("due")
    site.wait_for_notes("ran")
    bus.emit("work.CRITICAL", priority=Priority.CRITICAL)
    site.wait_until(lambda: Priority.CRITICAL in ran(site))

    assert len(ran(site)) < 500
    site.settle()
    assert len(ran(site)) == 501


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_subscribers_that_hang_leave_room_for_urgent_work_and_for_their_own_level(site, pool):
    bus = site.deploy(levels)
    bus.emit_many([("order.synced", {})] * 1000, priority=Priority.LOW)
    site.worker("-P", pool, concurrency=2)
    site.wait_for_notes("erp", 2)

    bus.emit("work.CRITICAL", priority=Priority.CRITICAL)
    site.wait_for_notes("ran")
    bus.emit_many([("stock.synced", {})] * 10, priority=Priority.LOW)
    site.wait_for_notes("warehouse")
    bus.emit_many([("work.LOW", {})] * 100, priority=Priority.LOW)
    site.wait_for_notes("ran", 101)
    assert len(site.notes("erp")) == 2
    assert len(site.notes("warehouse")) <= 2

    site.open("erp")
    site.settle()
    assert site.outcomes("erp") == ["done"] * 1010


def limited(bus):
    for name in ("first", "second"):
        bus.subscriber("order.placed", name=name, concurrency=1)(lambda event, ctx: note("ran"))


@pytest.mark.slow
def test_no_spare_process_is_added_while_the_pool_only_waits_for_the_database(production):
    bus = production.deploy(limited)
    worker = production.worker(concurrency=2)
    long_waits = text(
        "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database() "
        "AND now() - query_start > '1.5 s'"
    )
    with production.session() as session:
        for handler in bus.runtime.handlers:
            locks.lock(session.connection(), handler.id)
        bus.emit("order.placed")
        production.wait_until(lambda: len(production.rows(long_waits)) == 2)
        assert len(worker.children()) == 2
    production.wait_for_notes("ran", 2)


@pytest.mark.slow
def test_the_spare_process_goes_when_it_is_no_longer_needed(site):
    bus = site.deploy(levels)
    bus.emit_many([("order.synced", {})] * 2)
    worker = site.worker(concurrency=2)
    site.wait_until(lambda: len(worker.children()) == 3)
    site.open("erp")
    site.wait_until(lambda: len(worker.children()) == 2, timeout=90)

    bus.emit_many([("work.LOW", {})] * 100)
    site.wait_for_notes("ran", 100)
