"""The broker holds a few wake-ups, however much work waits."""

import sys

import pytest

from celerybus.celery.publisher import MOST_ANNOUNCEMENTS
from celerybus.store import tables
from harness import Process
from tests.faults.workload import assert_effects, emit_numbers, outlast, steady, stream, worked

# Each child is an emitter with connections of its own, as under a web server that recycles its processes.
SHORT_LIVED_EMITTERS = """
import os
from tests.support.app import bus

bus.emit("work", {"n": 0})
for n in range(1, 40):
    if os.fork() == 0:
        bus.emit("work", {"n": n})
        bus.runtime.wake_up_sender.flush()
        os._exit(0)
    assert os.wait()[1] == 0
"""


def messages_in(redis):
    with redis.client() as client:
        return sum(client.llen(key) for key in client.scan_iter(_type="list"))


@pytest.mark.slow
def test_with_workers_down_redis_stays_small_however_many_events_and_emitters_come(redis_site, own_redis):
    site, bus = redis_site, redis_site.deploy(steady)
    for start in range(40, 2040, 20):
        emit_numbers(bus, "work", range(start, start + 20))
        bus.runtime.wake_up_sender.flush()
    emitters = site.keep(Process([sys.executable, "-c", SHORT_LIVED_EMITTERS], site.folder, site.env).start())
    assert emitters.wait(120) == 0

    assert site.count(tables.outbox) == 2040
    assert 1 <= messages_in(own_redis) <= MOST_ANNOUNCEMENTS
    with own_redis.client() as client:
        assert client.dbsize() <= 3


@pytest.mark.slow
def test_wake_ups_do_not_pile_up_in_a_starved_queue(redis_site, own_redis):
    site, bus = redis_site, redis_site.deploy(steady)
    site.worker(concurrency=1)
    emit_numbers(bus, "hold", [0])
    site.wait_for_notes("held")
    site.worker("-P", "solo")
    emit_numbers(bus, "hold", [1])
    site.wait_for_notes("held", 2)

    sizes = []
    with stream(bus) as emitted:
        for _ in range(40):  # both workers sweep several times a second
            outlast(0.2)
            sizes.append(messages_in(own_redis))
    assert 2 <= max(sizes) <= 8
    site.open("go")
    site.settle()
    assert_effects(site, ["held 0", "held 1", *worked(emitted)])
