"""Only the database's clock counts."""

import os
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
    emit_numbers(bus, "work", range(50))
    outlast(LEASE + 3)
    site.open("go")
    site.wait_until(lambda: len(site.effects()) >= 104 and site.outcomes("tick"))
    for beat in beats:
        beat.stop()

    assert any(abs(each["at"] - began) > 10_000 for each in site.notes())
    assert_effects(site, ["held 0", "held 1", "held 2", "later", *worked(range(50))])
    assert_no_attempt_was_spent(site)
    ticks = sorted(moment.timestamp() for (moment,) in site.rows(select(tables.ticks.c.scheduled_for)))
    assert began < ticks[0] <= ticks[-1] < time.time()
    assert ticks == [ticks[0] + second for second in range(len(ticks))]
