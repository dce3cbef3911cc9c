"""How many outside calls a kill has made again."""

import os
import signal
import time
from collections import Counter

import pytest

from tests.support.scenario import first_time, note, wait_at

EVENTS = 3000


def quick(bus):
    def call(event, ctx):
        note("called", n=event.data["n"])
        if event.data["n"] % 1000 == 900 and first_time(event.data["n"]):
            os.kill(os.getpid(), signal.SIGKILL)

    bus.subscriber("in.turn", name="in_turn")(call)
    bus.subscriber("on.threads", name="on_threads", threads=4)(call)

    @bus.channel("pager", threads=2)
    def page(notification):
        note("paged", to=notification.to)
        if notification.to == "90" and first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    @bus.subscriber("then.held")
    def then_held(event, ctx):
        if event.data["n"] == EVENTS - 1:
            wait_at("never")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "under_way"), [("in.turn", 1), ("on.threads", 4)])
def test_the_death_of_a_pool_process_repeats_only_the_calls_under_way(production, name, under_way):
    site, bus = production, production.deploy(quick)
    bus.emit_many([(name, {"n": n}) for n in range(EVENTS)])
    worker = site.worker()
    site.settle()

    calls = Counter(each["n"] for each in site.notes("called"))
    assert len(calls) == EVENTS
    assert 3 <= calls.total() - EVENTS <= 3 * under_way
    assert site.outcomes().count("done") == EVENTS
    worker.wait_for_log("INFO/MainProcess] subscriber=")  # it logs what it records for the dead


def test_ends_are_recorded_while_their_slice_goes_on(site):
    bus = site.deploy(quick)
    bus.emit_many([("then.held", {"n": n}) for n in range(EVENTS)])
    site.worker(concurrency=1)
    site.wait_until(lambda: len(site.attempts()) == EVENTS - 1)
    assert len(site.deliveries()) == 1


@pytest.mark.slow
def test_a_thread_records_a_send_before_it_makes_the_next(production):
    site, bus = production, production.deploy(quick)
    for number in range(100):
        bus.notify(to=str(number), channel="pager", template="hello")
    site.worker(concurrency=1)
    site.settle()

    again = [to for to, times in Counter(each["to"] for each in site.notes("paged")).items() if times > 1]
    assert 1 <= len(again) <= 2
    assert set(again) <= {each.to for each in bus.notifications() if each.doubtful}


@pytest.mark.slow
def test_the_supervisor_of_the_threads_pool_records_what_its_dead_worker_had_done(production):
    site, bus = production, production.deploy(quick)
    bus.emit_many([("in.turn", {"n": n}) for n in range(1000)])
    doomed = site.worker("-P", "solo", ready=False)
    site.wait_until(lambda: len(site.attempts()) == len(site.notes("called")) - 1 and not doomed.running)
    site.worker()
    site.settle()
    assert len(site.notes("called")) == 1001


def crashing_first(bus):
    @bus.subscriber("work.came")
    def work(event, ctx):
        if event.data["n"] == 0 and first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        note("ran", n=event.data["n"])
        time.sleep(0.01)


@pytest.mark.slow
def test_a_delivery_that_is_charged_its_first_crash_does_not_go_behind_the_backlog(production):
    site, bus = production, production.deploy(crashing_first)
    bus.emit_many([("work.came", {"n": n}) for n in range(3000)])
    site.worker(concurrency=1)
    site.wait_until(lambda: 0 in [each["n"] for each in site.notes("ran")])
    assert len(site.notes("ran")) < 2000
