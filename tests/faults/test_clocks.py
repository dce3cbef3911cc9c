"""Only the database's clock counts."""

import os
import threading
import time
from pathlib import Path

import pytest
from sqlalchemy import select

from celerybus.store import tables
from celerybus.store.processes import LEASE
from tests.faults.workload import (
    assert_effects,
    assert_no_attempt_was_spent,
    emit_numbers,
    outlast,
    steady,
    worked,
)
from tests.support.scenario import write


def clock_off_by(offset):
    library = next(Path("/usr/lib").glob("**/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("libfaketime is not installed")
    return {"LD_PRELOAD": str(library), "FAKETIME": offset, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}


def timed(bus):
    if "FAKETIME" in os.environ:  # libfaketime 0.9.10 breaks the call that Python's own sleep makes
        time.sleep = lambda seconds: threading.Event().wait(seconds)
    steady(bus)

    @bus.subscriber("later")
    def later(event, ctx):
        write(ctx, "later")

    @bus.job(every=1, catch_up="all")
    def tick(ctx):
        pass


@pytest.mark.slow
def test_workers_and_beats_whose_clocks_are_hours_apart_agree(production):
    site, bus = production, production.deploy(timed)
    began = time.time()
    clocks = [clock_off_by("+3h"), clock_off_by("-3h")]
    beats = [site.beat(env=clock) for clock in clocks]
    for number, clock in enumerate(clocks):
        site.worker("-P", "threads", env=clock)
        emit_numbers(bus, "hold", [number])
        site.wait_for_notes("held", number + 1)
    emit_numbers(bus, "hold", [2])
    bus.emit("later", {}, delay=3600)
    bus.emit("later", {}, delay=2)
    emit_numbers(bus, "work", range(10))
    outlast(LEASE + 3)
    site.open("go")
    site.wait_until(lambda: len(site.effects()) >= 24 and site.outcomes("tick"))
    assert [beat.stop() for beat in beats] == [0, 0]

    assert any(abs(each["at"] - began) > 10_000 for each in site.notes())
    assert_effects(site, ["held 0", "held 1", "held 2", "later", *worked(range(10))])
    assert_no_attempt_was_spent(site)
    ticks = sorted(moment.timestamp() for (moment,) in site.rows(select(tables.ticks.c.scheduled_for)))
    assert began < ticks[0] <= ticks[-1] < time.time()
    assert ticks == [ticks[0] + second for second in range(len(ticks))]
