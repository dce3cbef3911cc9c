"""`key=`: one delivery at a time for each key, in emit order."""

import asyncio
import os
import random
import signal
import time
from collections import defaultdict
from itertools import pairwise

import pytest

from celerybus import PermanentError, Priority, RetryLater
from tests.support.scenario import first_time, is_open, note, write


def keyed(bus):
    @bus.subscriber(["order.placed", "payment.captured"], key={"order.placed": "id", "payment.captured": "order_id"})
    def in_order(event, ctx):
        key, number = event.data.get("order_id") or event.data["id"], event.data["number"]
        began = time.time()
        if event.data.get("kills") and first_time(f"kill {key}"):
            os.kill(os.getpid(), signal.SIGKILL)
        if event.data.get("flaky") and ctx.attempt == 1:
            raise ConnectionError
        if event.data.get("waits") and not is_open(key):
            note(f"{key} waits")
            raise RetryLater(0.05)
        if event.data.get("fails"):
            raise PermanentError
        write(ctx, f"{key} {number}")
        note("ran", key=key, began=began)

    bus.subscriber("odd.keyed", key="id", name="oddly_keyed")(lambda event, ctx: None)

    @bus.subscriber("stock.moved", key="id")
    async def in_order_async(event, ctx):
        began = time.time()
        await asyncio.sleep(random.random() / 200)
        note("moved", key=event.data["id"], number=event.data["number"], began=began)


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(keyed)
    shared_site.worker(concurrency=3)
    return shared_site


def numbers(site, prefix):
    by_key = defaultdict(list)
    for key, number in map(str.split, site.effects()):
        if key.startswith(prefix):
            by_key[key].append(int(number))
    return by_key


def assert_apart(runs):
    by_key = defaultdict(list)
    for run in runs:
        by_key[run["key"]].append(run)
    for same in by_key.values():
        assert all(earlier["at"] <= later["began"] for earlier, later in pairwise(same))


def test_each_key_runs_in_emit_order_across_events_priorities_retries_and_a_kill(site):
    chance = random.Random(5)
    with site.session() as session, session.begin():
        for number in range(12):
            for key in (f"mixed{index}" for index in range(10)):
                data = {"number": number, "flaky": chance.random() < 0.1, "kills": (key, number) == ("mixed3", 6)}
                name, field = chance.choice([("order.placed", "id"), ("payment.captured", "order_id")])
                site.bus.emit(name, {field: key, **data}, priority=chance.choice(list(Priority)), session=session)
    site.settle(timeout=120)

    assert numbers(site, "mixed") == {f"mixed{index}": list(range(12)) for index in range(10)}
    assert_apart(site.notes("ran"))
    assert (site.folder / "kill mixed3.once").exists()


def test_an_urgent_event_waits_for_an_earlier_one_that_is_still_behind_a_backlog(site):
    with site.session() as session, session.begin():
        site.bus.emit_many([("noise.made", {})] * 4500, priority=Priority.LOW, session=session)
        site.bus.emit("order.placed", {"id": "late", "number": 0}, priority=Priority.LOWEST, session=session)
        site.bus.emit("order.placed", {"id": "late", "number": 1}, priority=Priority.CRITICAL, session=session)
    site.settle()

    assert numbers(site, "late") == {"late": [0, 1]}


def test_a_retrying_delivery_holds_back_only_its_own_key(site):
    site.bus.emit("order.placed", {"id": "held", "number": 0, "waits": True})
    site.bus.emit_many([("order.placed", {"id": key, "number": n}) for n in (1, 2) for key in ("held", "free")])
    site.wait_until(lambda: numbers(site, "free") == {"free": [1, 2]})
    site.wait_for_notes("held waits", 2)
    assert not numbers(site, "held")

    site.open("held")
    site.settle()
    assert numbers(site, "held") == {"held": [0, 1, 2]}


def test_a_failed_delivery_gives_up_its_place(site):
    site.bus.emit_many([("order.placed", {"id": "broken", "number": n, "fails": n == 1}) for n in range(3)])
    site.settle()

    assert numbers(site, "broken") == {"broken": [0, 2]}
    assert [(each.key, each.state) for each in site.deliveries()] == [("broken", "failed")]


def test_a_key_of_any_size_or_kind_stops_no_fan_out(site):
    keys = [10**5000, "\0", "x" * 10_000, ["a", "list"], None]
    site.bus.emit_many([("odd.keyed", {"id": key}) for key in keys])
    site.settle()

    assert site.outcomes("oddly_keyed") == ["done"] * len(keys)


def test_async_deliveries_of_one_key_do_not_overlap(site):
    site.bus.emit_many([("stock.moved", {"id": index % 20, "number": index // 20}) for index in range(200)])
    site.settle()

    moved = site.notes("moved")
    assert_apart(moved)
    for key in range(20):
        assert [run["number"] for run in moved if run["key"] == key] == list(range(10))


def test_a_long_line_keeps_its_order_though_a_claim_takes_many_of_it(site):
    def event(n):
        return "order.placed", {"id": "long", "number": n, "flaky": n % 70 == 35, "fails": n == 150, "kills": n == 222}

    site.bus.emit_many(map(event, range(300)))
    site.settle()

    assert numbers(site, "long") == {"long": [n for n in range(300) if n != 150]}
    assert_apart(site.notes("ran"))
