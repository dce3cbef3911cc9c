"""Stopping a worker, gently or not."""

import signal
import threading

import pytest

from celerybus.model.outcomes import Outcome
from celerybus.store import tables
from celerybus.store.crashes import Witnessed
from celerybus.store.tables import Kind
from tests.faults.workload import (
    assert_effects,
    assert_no_attempt_was_spent,
    claimed,
    emit_numbers,
    outlast,
    steady,
    wait_for_more_effects,
    worked,
)

slow = pytest.mark.slow


def busy_worker(site, pool):
    """With an async and a sync handler at the gate, and more waiting."""
    bus = site.deploy(steady)
    worker = site.worker("-P", pool, concurrency=1)
    emit_numbers(bus, "hold.async", [0])
    site.wait_for_notes("held_async")
    emit_numbers(bus, "hold", range(10))
    site.wait_for_notes("held")
    return worker


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "send"),
    [
        ("prefork", "signal_group"),
        pytest.param("prefork", "signal", marks=slow),
        pytest.param("threads", "signal", marks=slow),
        pytest.param("solo", "signal", marks=slow),
    ],
)
def test_sigterm_finishes_the_running_handlers_and_gives_back_the_rest(site, pool, send):
    worker = busy_worker(site, pool)
    getattr(worker, send)(signal.SIGTERM)
    worker.wait_for_log("Warm shutdown")
    outlast(1)
    site.open("go")
    assert worker.wait(60) == 0

    assert_effects(site, ["held 0", "held_async 0"])
    assert site.outcomes() == ["done"] * 2
    assert [(each.claim, each.strikes) for each in site.deliveries()] == [(None, 0)] * 9
    assert site.count(tables.processes) == 0


@slow
def test_sigterm_to_the_whole_group_under_load_loses_nothing(site):
    emit_numbers(site.deploy(steady), "work", range(600))
    for _ in range(3):
        worker = site.worker()
        if site.deliveries():
            wait_for_more_effects(site, 1)
        worker.signal_group(signal.SIGTERM)
        assert worker.wait(60) == 0
        assert claimed(site) == 0
    site.worker()
    site.settle(120)
    assert_effects(site, worked(range(600)))
    assert_no_attempt_was_spent(site)


@slow
def test_a_cold_stop_waits_for_no_handler_and_loses_nothing(site):
    worker = busy_worker(site, "prefork")
    worker.signal(signal.SIGQUIT)
    worker.wait(60)
    site.wait_until(lambda: not worker.family(), what="the children to end")
    assert site.effects() == []

    site.open("go")
    site.worker()
    site.settle()
    assert_effects(site, ["held_async 0", *(f"held {n}" for n in range(10))])


def test_a_process_that_has_left_sqlite_locked_does_not_wait_for_that_lock_as_it_exits(embedded, monkeypatch):
    monkeypatch.setattr("celerybus.store.backends.sqlite.connections.LOCK_WAIT", 3600)
    monkeypatch.setattr("celerybus.engine.executor.executor._PATIENCE_AT_EXIT", 0.1)
    bus = embedded.deploy(steady)
    executor = bus.runtime.executor().start()
    executor.recorder.reporter.count(1, [Witnessed(Kind.SUBSCRIBER, "plain", 1, 100, 1, None, 1, Outcome.DONE, None)])
    with embedded.engine.begin() as left_open:
        left_open.exec_driver_sql("BEGIN IMMEDIATE")
        stopping = threading.Thread(target=executor.stop, daemon=True)
        stopping.start()
        embedded.wait_until(lambda: not stopping.is_alive(), what="it to stop")
