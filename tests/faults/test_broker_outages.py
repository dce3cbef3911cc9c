"""The broker only carries hints, so it may stop, freeze or forget."""

import pytest

from tests.faults.workload import (
    assert_effects,
    assert_no_attempt_was_spent,
    emit_numbers,
    outlast,
    steady,
    stream,
    wait_for_more_effects,
    worked,
)
from tests.support.scenario import note


@pytest.mark.slow
def test_emit_returns_while_redis_is_frozen_or_down_and_the_events_are_delivered_later(redis_site, own_redis):
    site, bus = redis_site, redis_site.deploy(steady)
    worker = site.worker()
    emit_numbers(bus, "work", range(5))
    site.settle()

    for start, (fail, mend) in {5: (own_redis.freeze, own_redis.thaw), 25: (own_redis.kill, own_redis.start)}.items():
        fail()
        for n in range(start, start + 10):
            bus.emit("work", {"n": n})
            with site.session() as session, session.begin():
                bus.emit("work", {"n": n + 10}, session=session)
        outlast(5)  # past the publishers' time-outs
        mend()
        site.settle()
        assert_effects(site, worked(range(start + 20)))
    assert_no_attempt_was_spent(site)
    assert worker.stop() == 0


@pytest.mark.slow
def test_wake_ups_that_vanish_in_a_flush_are_sent_again(redis_site, own_redis):
    site, bus = redis_site, redis_site.deploy(steady)
    site.worker(concurrency=1)
    emit_numbers(bus, "hold", [0])
    site.wait_for_notes("held")
    emit_numbers(bus, "work", range(50))
    with own_redis.client() as client:
        site.wait_until(lambda: client.llen("events.default") >= 2, what="the wake-ups")
    own_redis.flush()
    site.open("go")
    site.settle()
    assert_effects(site, ["held 0", *worked(range(50))])
    assert_no_attempt_was_spent(site)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_redis_restarts_five_times_under_load_and_the_same_worker_delivers_everything(redis_site, own_redis, pool):
    site, bus = redis_site, redis_site.deploy(steady)
    worker = site.worker("-P", pool)
    with stream(bus) as emitted:
        for _ in range(5):
            wait_for_more_effects(site)
            connections = worker.log.count("Connected to redis")
            own_redis.kill()
            own_redis.start()
            worker.wait_until(lambda before=connections: worker.log.count("Connected to redis") > before, 60)
    site.settle()
    assert_effects(site, worked(emitted))
    assert_no_attempt_was_spent(site)
    assert worker.stop() == 0


@pytest.mark.slow
def test_a_running_handler_is_left_alone_when_the_broker_is_lost(redis_site, own_redis):
    site, bus = redis_site, redis_site.deploy(steady)
    worker = site.worker()
    emit_numbers(bus, "hold.written", [0])
    site.wait_for_notes("held_written")
    own_redis.kill()
    own_redis.start()
    worker.wait_until(lambda: worker.log.count("Connected to redis") > 1, 60)
    emit_numbers(bus, "work", [1])
    site.wait_until(lambda: len(site.effects()) == 2)
    site.open("go")
    site.settle()
    assert_effects(site, ["held_written 0", *worked([1])])
    assert site.outcomes("held_written") == ["done"]


def patient(bus):
    @bus.subscriber("later")
    def remind(event, ctx):
        note("reminded", emitted_at=event.emitted_at.timestamp())
        outlast(event.data["takes"])


@pytest.mark.slow
def test_a_delay_or_a_handler_longer_than_the_visibility_timeout_gives_one_run(redis_site):
    site = redis_site
    bus = site.deploy(patient, broker_transport_options={"visibility_timeout": 1})
    site.worker()
    bus.emit("later", {"takes": 12}, delay=6)
    site.wait_for_notes("reminded")
    site.worker()  # a worker that starts restores what is overdue
    site.settle()
    (run,) = site.notes("reminded")
    assert run["at"] >= run["emitted_at"] + 6
    assert site.outcomes() == ["done"]
