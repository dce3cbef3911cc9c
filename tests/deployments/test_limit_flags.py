"""The worker's flags are for the application's own tasks, and those that are given are kept."""

import time

import pytest
from celery import signals
from celery.exceptions import SoftTimeLimitExceeded

from tests.support.scenario import note, write


def slow(bus):
    @bus.subscriber("work", time_limit=60)
    def takes_its_time(event, ctx):
        note("called")
        time.sleep(3.5)
        write(ctx, "done")

    @bus.app.task(name="theirs", shared=False)
    def theirs():
        try:
            time.sleep(30)
        except SoftTimeLimitExceeded:
            note("limited")


def counting_timers(bus):
    bus.subscriber("work", name="nothing")(lambda event, ctx: None)

    def watch(sender, **_):
        def count(*_):
            note("timers", distant=sum(entry.eta > time.monotonic() + 3000 for entry in sender.timer.queue))

        signals.task_received.connect(lambda **_: sender.timer.call_after(0.2, count), weak=False)

    signals.worker_ready.connect(watch, weak=False)


@pytest.mark.slow
def test_the_workers_time_limits_leave_a_handler_its_own(embedded):
    embedded.deploy(slow).emit("work", {})
    embedded.worker("--time-limit", "2", "--soft-time-limit", "1")
    embedded.settle()
    assert (embedded.outcomes(), len(embedded.notes("called"))) == (["done"], 1)
    embedded.bus.app.send_task("theirs")
    embedded.wait_for_notes("limited", timeout=20)


@pytest.mark.slow
def test_a_wake_up_sets_no_timer_in_the_worker(embedded):
    """Celery keeps a cancelled timer until it is due."""
    bus = embedded.deploy(counting_timers, task_time_limit=3600)
    embedded.worker()
    for number in range(1, 4):
        bus.emit("work", {})
        embedded.wait_for_notes("timers", number)
    assert {each["distant"] for each in embedded.notes("timers")} == {0}


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "prefetched"), [((), 2), (("--prefetch-multiplier", "4"), 8)])
def test_a_prefetch_multiplier_that_is_given_is_kept_though_it_is_celerys_default(production, flags, prefetched):
    app = production.deploy(slow).app
    production.worker(*flags)
    (stats,) = production.wait_until(app.control.inspect(limit=1).stats).values()
    assert stats["prefetch_count"] == prefetched
