"""Real beats and a real worker."""

import time
from itertools import pairwise

import pytest
from sqlalchemy import select

from celerybus.model import payloads
from celerybus.store import tables
from tests.support.scenario import is_open, note, write

PERIOD = 0.5


def scenario(bus):
    @bus.job(every=PERIOD, catch_up="all")
    def steady(ctx):
        write(ctx, ctx.scheduled_for.timestamp())

    @bus.subscriber("digest.due")
    def digest(event, ctx):
        note("digest", tick=event.scheduled_for.timestamp())

    @bus.job(every=PERIOD, time_limit=8, max_retries=0)
    def hung(ctx):
        note("hung")
        while not is_open("cured"):
            time.sleep(0.05)


@pytest.mark.slow
def test_two_beats_with_one_killed_and_a_corrupt_schedule_file_run_each_tick_once_beside_a_hung_job(site):
    (site.folder / "celerybeat-schedule").write_bytes(b"corrupt")
    site.deploy(scenario).schedule("digest", "digest.due", every=PERIOD, catch_up="all")
    site.worker()
    beats = [site.beat(), site.beat()]

    def more_ticks():
        wanted = len(site.effects()) + 3
        site.wait_until(lambda: len(site.effects()) >= wanted)

    site.wait_until(lambda: site.count(tables.processes, tables.processes.c.role == "beat") == 2)
    more_ticks()
    beats[0].kill()
    killed_at = time.time()
    more_ticks()
    failed = site.wait_until(lambda: [each for each in site.attempts("hung") if each.outcome == "failed"])[0]
    site.open("cured")
    site.wait_until(lambda: "done" in site.outcomes("hung"))

    moments = [float(each) for each in site.effects()]
    assert {later - earlier for earlier, later in pairwise(moments)} == {PERIOD}
    stored = site.rows(select(tables.events.c.metadata).order_by(tables.events.c.seq))
    emitted = [payloads.decode(row.metadata)["scheduled_for"].timestamp() for row in stored]
    assert {later - earlier for earlier, later in pairwise(emitted)} == {PERIOD}
    assert emitted[-1] > killed_at
    site.wait_until(lambda: {each["tick"] for each in site.notes("digest")} >= set(emitted))
    assert "time limit of 8 s" in failed.detail
    first, second = (each["at"] for each in site.notes("hung")[:2])
    assert second - first > 7, "a tick overlapped the hung one"
    finished = [row.finished_at.timestamp() for row in site.rows(select(tables.ticks)) if row.status == "succeeded"]
    assert any(first + 1 < moment < first + 7 for moment in finished), "the hung job stopped the other"
    assert [path.read_bytes() for path in site.folder.glob("celerybeat-schedule*")] == [b"corrupt"]
