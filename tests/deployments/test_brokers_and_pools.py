"""One acceptance suite for every broker and pool."""

import time
from itertools import pairwise

import pytest

from celerybus import Priority
from harness import PgBouncer, RabbitMQ
from tests.acceptance import test_main_job as main_job
from tests.conftest import server
from tests.faults.workload import (
    assert_effects,
    assert_no_attempt_was_spent,
    emit_numbers,
    steady,
    stream,
    wait_for_more_effects,
    worked,
)
from tests.support.scenario import note

pytestmark = pytest.mark.slow
POOLS = ["prefork", "threads", "solo"]
accept = main_job.test_orders_go_through_subscribers_sends_and_workflows_and_a_job_ticks


@pytest.fixture(scope="module")
def rabbitmq():
    with server(RabbitMQ) as running:
        yield running


@pytest.fixture
def rabbit(rabbitmq, postgres, make_site):
    return make_site(postgres.create_database(), rabbitmq.url)


@pytest.fixture(params=["production", "rabbit", "embedded"])
def anywhere(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("pool", POOLS)
def test_every_kind_of_work_runs(anywhere, pool):
    anywhere.conf["worker_pool"] = pool
    accept(anywhere, "fork")
    assert f"({pool.removesuffix('s')})" in anywhere.processes[0].log


def test_every_kind_of_work_runs_behind_pgbouncer_in_transaction_mode(postgres, redis, production, make_site):
    with server(PgBouncer, postgres, default_pool_size=6) as pooler:
        accept(make_site(pooler.create_database(), production.broker_url), "fork")


def test_a_backlog_and_a_restart_of_pgbouncer_cost_nothing(postgres, production):
    site, bus = production, production.deploy(steady)
    emit_numbers(bus, "work", range(400))
    with server(PgBouncer, postgres, default_pool_size=4) as pooler:
        site.conf["bus_database_url"] = pooler.url_for(site.database_url)
        worker = site.worker()
        wait_for_more_effects(site, 100)
        pooler.restart()
        site.settle(120)
    assert_effects(site, worked(range(400)))
    assert_no_attempt_was_spent(site)
    assert "prepared statement" not in worker.log


def backlog(bus):
    for number in range(3):

        @bus.subscriber("bulk", name=f"bulk_{number}", priority=Priority.LOW)
        def bulk(event, ctx):
            note("bulk")
            time.sleep(0.01)

    @bus.subscriber("urgent", priority=Priority.CRITICAL)
    def urgent(event, ctx):
        note("urgent")


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("broker", ["production", "rabbit"])
def test_critical_work_starts_behind_a_backlog_which_then_drains_without_gaps(request, broker, pool):
    site = request.getfixturevalue(broker)
    bus = site.deploy(backlog)
    emit_numbers(bus, "bulk", range(150))
    site.worker("-P", pool)
    site.wait_for_notes("bulk", 30)
    bus.emit("urgent", {})
    before = len(site.notes())
    site.settle(120)

    notes = site.notes()
    assert len(notes) == 451
    assert [each["what"] for each in notes].index("urgent") - before < 200
    # A pool that waits for the broker's poll between turns would stall in every turn, of which there are many.
    stalls = [later for earlier, later in pairwise(notes) if later["at"] - earlier["at"] > 0.8]
    assert len(stalls) < 4


def test_rabbitmq_is_killed_under_load_and_the_same_worker_delivers_everything(rabbit, rabbitmq):
    site, bus = rabbit, rabbit.deploy(steady)
    site.worker()
    with stream(bus, burst=1) as emitted:
        wait_for_more_effects(site)
        rabbitmq.kill()
        rabbitmq.start()
    site.settle(120)
    assert_effects(site, worked(emitted))
    assert_no_attempt_was_spent(site)
