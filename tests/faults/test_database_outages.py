"""An outage of our own database costs no attempts, and doubles nothing."""

import resource

import pytest
from sqlalchemy import text
from sqlalchemy.event import listen

from celerybus.store.processes import LEASE
from tests.faults.workload import (
    assert_effects,
    assert_no_attempt_was_spent,
    emit_numbers,
    outlast,
    steady,
    wait_for_more_effects,
    worked,
)
from tests.support.scenario import is_open, note, wait_at, write


@pytest.mark.slow
@pytest.mark.parametrize(("fail", "mend"), [("kill", "start"), ("freeze", "thaw")])
def test_after_an_outage_longer_than_a_lease_nobody_is_taken_for_dead(postgres_site, own_postgres, fail, mend):
    site, bus = postgres_site, postgres_site.deploy(steady, bus_max_retries=0)
    workers = [site.worker(ready=False), site.worker()]
    for name, noted in (("hold.async", "held_async"), ("hold", "held"), ("hold.written", "held_written")):
        emit_numbers(bus, name, [0])
        site.wait_for_notes(noted)
    outlast(LEASE)  # both now judge others
    emit_numbers(bus, "work", range(600))
    wait_for_more_effects(site)

    getattr(own_postgres, fail)()
    outlast(LEASE + 2)
    getattr(own_postgres, mend)()
    outlast(LEASE + 2)
    site.open("go")
    site.settle()

    assert_effects(site, ["held 0", "held_async 0", "held_written 0", *worked(range(600))])
    assert_no_attempt_was_spent(site)
    assert len(site.notes("held")) == len(site.notes("held_async")) == 1
    assert {each["attempt"] for each in site.notes("held_written")} == {1}
    assert all(worker.running and "died or froze" not in worker.log for worker in workers)


def through(proxy, site):
    """The test's own bus stays on the direct route."""
    site.conf["bus_database_url"] = proxy.url_for(site.database_url)


def frozen_while_connecting(bus):
    @bus.subscriber("work")
    async def awaited(event, ctx):
        def wait_for_the_freeze(*_):
            note("connected")
            wait_at("frozen")

        if not is_open("frozen"):
            listen(ctx.session.sync_session.owner.engine, "connect", wait_for_the_freeze, insert=True)
        await write(ctx, "written")


@pytest.mark.slow
def test_a_connection_that_freezes_as_it_is_set_up_is_given_up_too(production, proxy):
    site, bus = production, production.deploy(frozen_while_connecting, bus_max_retries=0)
    through(proxy, site)
    site.worker(concurrency=1)
    bus.emit("work")
    site.wait_for_notes("connected")
    proxy.freeze()
    site.open("frozen")
    site.settle(timeout=45)
    assert site.effects() == ["written"]


@pytest.mark.slow
def test_connections_that_freeze_for_good_are_given_up_and_their_locks_ended(production, proxy):
    site, bus = production, production.deploy(steady, bus_max_retries=0)
    through(proxy, site)
    site.worker()
    emit_numbers(bus, "hold.written", [0])
    site.wait_for_notes("held_written")
    emit_numbers(bus, "work", range(400))
    wait_for_more_effects(site)

    proxy.freeze()
    site.open("go")
    site.settle(timeout=90)
    assert_effects(site, ["held_written 0", *worked(range(400))])
    assert "failed" not in site.outcomes()
    assert not site.rows(text("SELECT 1 FROM pg_locks WHERE relation = 'effects'::regclass"))


@pytest.mark.slow
def test_a_commit_whose_answer_is_lost_is_neither_repeated_nor_left_hanging(production, proxy):
    site, bus = production, production.deploy(steady)
    through(proxy, site)
    site.worker()
    site.open("go")
    commits = {
        "a claim": ("hold", b"UPDATE bus_deliveries SET claim"),
        "a handler": ("hold", b"held 1"),
        "an async handler": ("hold.async", b"held_async 2"),
        "a fan-out": ("hold", b"[4]"),  # its list of events; the statement is prepared by now
    }
    for n, (what, (name, marker)) in enumerate(commits.items()):
        proxy.drop_next_commit_answer(after=marker)
        emit_numbers(bus, name, [n])
        site.settle()
        site.wait_until(lambda n=n: proxy.dropped_commit_answers == n + 1, 10, f"the lost answer to {what}")

    assert_effects(site, ["held 0", "held 1", "held_async 2", "held 3"])
    assert len(site.notes()) == 4
    assert site.outcomes() == ["done"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["embedded", "redis"])
def test_a_full_disk_on_sqlite_stops_the_work_and_costs_nothing(make_site, tmp_path, own_redis, broker):
    brokers = {"embedded": f"sqla+sqlite:///{tmp_path}/broker.db", "redis": own_redis.url}
    site = make_site(f"sqlite:///{tmp_path}/shop.db", brokers[broker])
    bus = site.deploy(steady, bus_max_retries=0)
    worker = site.worker()
    emit_numbers(bus, "hold", [0])
    site.wait_for_notes("held")
    emit_numbers(bus, "work", range(200))
    wait_for_more_effects(site)

    def limit_files_to(size):  # the kernel then refuses every write, without the need to mount anything
        for process in worker.family():
            process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit_files_to(0)
    site.open("go")
    emit_numbers(bus, "work", range(200, 210))
    outlast(LEASE + 2)
    assert "held 0" not in site.effects()
    limit_files_to(resource.RLIM_INFINITY)

    site.settle(120)
    assert_effects(site, ["held 0", *worked(range(210))])
    assert_no_attempt_was_spent(site)
    assert site.rows(text("PRAGMA integrity_check")) == [("ok",)]
