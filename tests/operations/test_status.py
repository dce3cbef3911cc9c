"""Status says plainly what is wrong."""

import pytest

from celerybus import Priority
from celerybus.operations import Operations, Unavailable, status
from celerybus.store import tables
from celerybus.store.sql import now
from harness import free_port
from tests.operations.shop import quiet
from tests.operations.stand_ins import appear, change, fail_all, fan


@pytest.fixture
def bus(site):
    return site.deploy(quiet)


def problems(bus):
    return {problem.code: problem for problem in Operations(bus).status().problems}


def test_work_that_waits_with_no_worker_and_jobs_with_no_beat_are_errors(bus):
    assert {code: each.severity for code, each in problems(bus).items()} == {"no-worker": "warning", "no-beat": "error"}
    bus.emit("a.one", {"id": 1})
    bus.emit("a.one", {"id": 2}, delay=3600)
    assert "1 event waits" in problems(bus)["no-worker"].message
    default = Operations(bus).status().levels[2]
    assert (default.events.waiting, default.events.scheduled) == (1, 1)

    appear(bus, "worker")
    appear(bus, "beat")
    assert Operations(bus).status().healthy
    assert problems(bus) == {}
    change(bus, tables.processes, seen_at=now(-9))
    assert problems(bus).keys() == {"no-worker", "no-beat"}


def test_a_level_or_subscriber_that_no_worker_serves_is_named(bus):
    appear(bus, "worker", [Priority.DEFAULT])
    bus.emit("a.one", {"id": 1})
    fan(bus)
    change(bus, tables.handlers, tables.handlers.c.name == "first", seen_at=now(-60))
    assert "events.low" in problems(bus)["no-queue"].message
    assert "subscriber first" in problems(bus)["no-code"].message


@pytest.mark.slow
def test_the_oldest_wait_is_an_error_unless_the_subscriber_is_paused(bus):
    appear(bus, "worker")
    bus.emit("a.two")
    fan(bus)
    change(bus, tables.deliveries, due_at=now(-600))
    assert 600 <= Operations(bus).handler("first").backlog.oldest_wait < 700
    assert "slow" in problems(bus)
    Operations(bus).pause("first")
    assert "slow" not in problems(bus)
    assert problems(bus)["paused"].severity == "warning"


def test_a_retry_that_fell_due_while_no_worker_was_up_counts_as_waiting(bus):
    bus.emit_many([("a.two", {})] * 2)
    fan(bus)
    change(bus, tables.deliveries, state="scheduled", failures=1, due_at=now(3600))
    change(bus, tables.deliveries, tables.deliveries.c.subject == 1, due_at=now(-5))
    backlog = Operations(bus).status().backlog
    assert (backlog.waiting, backlog.retrying) == (1, 1)
    assert problems(bus)["no-worker"].severity == "error"


def test_names_that_no_subscriber_wants_are_told_until_one_does(site, bus):
    bus.emit("c.craeted")
    fan(bus)
    assert "c.craeted (1)" in problems(bus)["no-subscriber"].message
    site.deploy(lambda bus: bus.subscriber("c.*", name="third")(lambda event, ctx: None))
    assert "no-subscriber" not in problems(bus)


def test_a_huge_backlog_is_counted_only_so_far_and_hides_no_failure(bus, monkeypatch):
    bus.emit("a.two")
    fail_all(bus)
    bus.emit_many([("a.two", {})] * 30)
    fan(bus)
    monkeypatch.setattr(status, "COUNT_CAP", 10)
    capped, exact = Operations(bus).status().backlog, Operations(bus).status(exact=True).backlog
    assert (capped.waiting, capped.failed, capped.capped) == (10, 1, True)
    assert (exact.waiting, exact.capped) == (30, False)


def test_looking_never_migrates(site):
    operations = Operations(site.deploy(quiet, migrate=False))
    for look in (operations.status, operations.events, operations.status):
        with pytest.raises(Unavailable, match="migrate"):
            look()


def test_a_database_that_is_away_is_named_without_its_password(embedded):
    url = f"postgresql://shop:hunter2@127.0.0.1:{free_port()}/shop"
    with pytest.raises(Unavailable, match="Cannot use the database") as raised:
        Operations(embedded.deploy(quiet, migrate=False, bus_database_url=url)).status()
    assert "hunter2" not in str(raised.value)
