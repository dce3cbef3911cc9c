"""`debounce=` folds a burst into one run, and a batch subscriber takes many events in one transaction."""

import os
import signal
import time

import pytest

from celerybus import PermanentError
from tests.support.scenario import first_time, note, wait_at, write


def gathering(bus):
    @bus.subscriber("product.updated", key="id", debounce=1)
    def reindex(event, ctx):
        note(f"reindex {event.data['id']}", version=event.data["version"])
        if event.data.get("kills") and first_time("debounce"):
            os.kill(os.getpid(), signal.SIGKILL)
        if event.data.get("waits"):
            wait_at("reindex")

    @bus.subscriber("price.changed", key="id", debounce=30, debounce_max=30)
    def never_quiet(event, ctx):
        note("repriced")

    @bus.subscriber("cursor.moved", key="id", debounce=0.5, debounce_max=1)
    def capped(event, ctx):
        note("capped")

    @bus.batch_subscriber("row.added", size=50, wait=0.5, max_retries=1)
    def store(events, ctx):
        run = events[0].data["run"]
        note(f"batch {run}", size=len(events))
        for event in events:
            write(ctx, f"{run} {event.data['number']}")
            if event.data.get("kills") and first_time("batch"):
                os.kill(os.getpid(), signal.SIGKILL)
            if event.data.get("bad"):
                raise ValueError("bad row")

    @bus.batch_subscriber("row.awaited", size=50)
    async def store_async(events, ctx):
        for event in events:
            await write(ctx, f"async {event.data['number']}")
            if event.data["number"] == 13:
                raise PermanentError


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(gathering)
    shared_site.worker()
    return shared_site


def stored(site, run):
    return sorted(int(number) for name, number in map(str.split, site.effects()) if name == run)


def test_fifty_quick_updates_give_one_run_for_the_last(site):
    began = time.time()
    site.bus.emit_many([("product.updated", {"id": key, "version": n}) for n in range(50) for key in "ab"])
    site.settle()

    for key in "ab":
        [run] = site.notes(f"reindex {key}")
        assert run["version"] == 49
        assert run["at"] >= began + 1


def test_an_update_during_the_run_gets_a_run_of_its_own_even_after_a_kill(site):
    site.bus.emit("product.updated", {"id": "c", "version": 1, "waits": True})
    site.wait_for_notes("reindex c")
    site.bus.emit("product.updated", {"id": "c", "version": 2, "kills": True})
    site.wait_until(lambda: len(site.deliveries("reindex")) == 2)
    site.open("reindex")
    site.settle()

    assert [run["version"] for run in site.notes("reindex c")] == [1, 2, 2]


def test_a_key_that_is_never_quiet_still_runs_at_debounce_max(site):
    def emit_and_look():
        site.bus.emit("cursor.moved", {"id": 1})
        return site.notes("capped")

    site.wait_until(emit_and_look)
    site.settle()
    assert site.outcomes("capped").count("done") == len(site.notes("capped"))


def test_events_come_in_full_batches_and_the_rest_after_the_wait(site):
    began = time.time()
    site.bus.emit_many([("row.added", {"run": "plain", "number": n}) for n in range(120)])
    site.settle()

    batches = site.notes("batch plain")
    assert sorted(batch["size"] for batch in batches) == [20, 50, 50]
    assert min(batches, key=lambda batch: batch["size"])["at"] >= began + 0.5
    assert stored(site, "plain") == list(range(120))


def test_a_killed_batch_writes_each_row_once(site):
    site.bus.emit_many([("row.added", {"run": "killed", "number": n, "kills": n == 20}) for n in range(50)])
    site.settle()

    assert stored(site, "killed") == list(range(50))


def test_a_failing_batch_is_split_until_the_bad_event_fails_alone(site):
    earlier = len(site.attempts("store"))
    site.bus.emit_many([("row.added", {"run": "split", "number": n, "bad": n == 17}) for n in range(50)])
    site.settle()

    assert stored(site, "split") == [n for n in range(50) if n != 17]
    assert sorted(site.outcomes("store")[earlier:]) == [*["done"] * 49, "failed", "retrying"]
    assert [each.error for each in site.deliveries("store")] == ["ValueError: bad row"]


def test_an_async_batch_is_split_too(site):
    site.bus.emit_many([("row.awaited", {"number": n}) for n in range(30)])
    site.settle()

    assert stored(site, "async") == [n for n in range(30) if n != 13]
    assert len(site.deliveries("store_async")) == 1


def test_later_updates_do_not_move_a_run_past_debounce_max(site):
    site.bus.emit("price.changed", {"id": 1})
    [first] = site.wait_until(lambda: site.deliveries("never_quiet"))
    site.bus.emit("price.changed", {"id": 1})
    site.wait_until(lambda: site.outcomes("never_quiet") == ["skipped"])

    [second] = site.deliveries("never_quiet")
    assert second.subject > first.subject
    assert abs((second.due_at - first.due_at).total_seconds()) < 0.01
