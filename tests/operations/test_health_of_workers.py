"""Health beside a real worker. Its patience is shortened, which only the process that asks needs to know."""

import time

import pytest
from celery.signals import worker_ready

from celerybus.operations import Operations, movement
from harness import Redis
from tests.conftest import server
from tests.support.scenario import is_open, note, wait_at

pytestmark = pytest.mark.slow


def limited(bus):
    bus.subscriber("plain", name="plain")(lambda event, ctx: note("plain"))
    bus.subscriber("work", name="hourly", rate_limit="1/h")(lambda event, ctx: note("hourly"))
    bus.subscriber("work", name="single", concurrency=1)(lambda event, ctx: wait_at("never"))
    bus.subscriber("work", name="slow")(lambda event, ctx: is_open("hurry") or time.sleep(0.05))
    bus.batch_subscriber("work", name="gathered", size=5000, wait=3600)(lambda events, ctx: None)


def forgetful(bus):
    limited(bus)

    @worker_ready.connect(weak=False)
    def forget(sender, **_):
        for name in [name for name in sender.strategies if name.endswith("plain")]:
            del sender.strategies[name]


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(movement, "STALLED_AFTER", 6)
    monkeypatch.setattr(movement, "TROUBLED_AFTER", 2)


def errors(site):
    return {each.code: each.message for each in Operations(site.bus).status().problems if each.severity == "error"}


def test_limits_and_a_long_backlog_are_healthy_and_a_queue_that_nobody_consumes_is_not(production):
    bus = production.deploy(limited)
    production.worker(concurrency=3)
    bus.emit_many([("work", {})] * 1000)

    def healthy_for_long():
        assert errors(production) == {}
        return (Operations(bus).handler("hourly").backlog.oldest_wait or 0) > 15

    production.wait_until(healthy_for_long)
    production.open("hurry")
    bus.app.control.cancel_consumer("events.default", reply=True)
    production.wait_until(lambda: bus.emit("plain") and "subscriber plain" in str(Operations(bus).status().problems))
    assert "stalled" in errors(production)


def test_a_task_that_is_not_registered_is_named(production):
    bus = production.deploy(forgetful)
    production.worker()
    bus.emit("plain")
    assert "its task is not registered" in production.wait_until(lambda: errors(production).get("stalled"))


def test_a_broker_that_is_down_is_named_until_it_is_back(postgres, make_site):
    with server(Redis) as redis:
        site = make_site(postgres.create_database(), redis.url)
        bus = site.deploy(limited)
        site.worker()
        redis.stop()
        bus.emit("plain")
        site.wait_until(lambda: "broker" in errors(site))
        redis.start()
        site.wait_for_notes("plain")
        site.wait_until(lambda: not errors(site))
