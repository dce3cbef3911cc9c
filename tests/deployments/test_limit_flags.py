"""The worker's flags are for the application's own tasks, and those that are given are kept."""

import time

import pytest

from tests.support.scenario import note, write


def slow(bus):
    @bus.subscriber("work", time_limit=60)
    def takes_its_time(event, ctx):
        note("called")
        time.sleep(3.5)
        write(ctx, "done")


def test_the_workers_time_limits_leave_a_handler_its_own(embedded):
    embedded.deploy(slow).emit("work", {})
    embedded.worker("--time-limit", "2", "--soft-time-limit", "1")
    embedded.settle()
    assert (embedded.outcomes(), len(embedded.notes("called"))) == (["done"], 1)


@pytest.mark.parametrize(("flags", "prefetched"), [((), 2), (("--prefetch-multiplier", "4"), 8)])
def test_a_prefetch_multiplier_that_is_given_is_kept_though_it_is_celerys_default(production, flags, prefetched):
    app = production.deploy(slow).app
    production.worker(*flags)
    (stats,) = production.wait_until(app.control.inspect(limit=1).stats).values()
    assert stats["prefetch_count"] == prefetched
