"""Partitions' limits and shared limits hold across workers and through kills, and strand nothing."""

import asyncio
import os
import random
import signal
import time
from base64 import b64encode
from collections import Counter, defaultdict

import pytest

from celerybus import Priority
from celerybus.channels import WebhookChannel
from celerybus.engine.executor.watchdog import SLOW_SLICE
from celerybus.operations import Operations, Selection
from celerybus.store import tables
from tests.channels.servers import HANG, http_server
from tests.support.scenario import first_time, most_at_once, note, write

WAYS = ("in_turn", "threaded", "awaited", "batched", "run")


def call(what, data, seconds=0.02):
    began = time.time()
    if data.get("kills") and first_time(what):
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(seconds)
    note(what, began=began, **data)


def in_each_way(bus, what, **options):
    """A handler of each kind. Their notes are all named `what`."""

    def plain(event, ctx):
        call(what, event.data)

    async def awaited(event, ctx):
        await asyncio.to_thread(call, what, event.data)

    def batched(events, ctx):
        call(what, events[0].data | {"sellers": sorted({event.data["seller"] for event in events})})

    def work(ctx, data: dict) -> None:
        call(what, data)

    def run(run, seller: str, data: dict) -> None:
        run.step(work, data)

    def start(event, ctx):
        ctx.start(run, event.data["seller"], event.data)

    def named(way):
        return {"name": f"{what}_{way}", **options}

    bus.subscriber(f"{what}.in_turn", **named("in_turn"))(plain)
    bus.subscriber(f"{what}.threaded", threads=6, **named("threaded"))(plain)
    bus.subscriber(f"{what}.awaited", **named("awaited"))(awaited)
    bus.batch_subscriber(f"{what}.batched", size=2, threads=3, **named("batched"))(batched)
    bus.workflow(**named("run"))(run)
    bus.subscriber(f"{what}.run", name=f"start_{what}")(start)


def tenants(bus):
    in_each_way(bus, "own", partition="seller", partition_concurrency=2)
    in_each_way(bus, "pooled", limit=bus.limit("pool", concurrency=3))
    quota = bus.limit("quota", rate_limit="10/500ms")
    bus.subscriber("quota.plain", name="quota_plain", limit=quota)(lambda event, ctx: call("quota", event.data, 0))
    bus.subscriber("quota.parted", name="quota_parted", limit=quota, partition="seller", threads=4)(
        lambda event, ctx: call("quota", event.data, 0)
    )
    bus.add_channel("hook", WebhookChannel(secret=b64encode(bytes(32)).decode(), allow_private=True, timeout=60))

    @bus.subscriber("call.metered", partition="seller", partition_rate_limit="4/500ms")
    def metered(event, ctx):
        call("metered", event.data, 0)

    @bus.subscriber("call.rationed", partition="seller", partition_rate_limit="1/h")
    def rationed(event, ctx):
        note("rationed", **event.data)

    def sometimes_slow(event, ctx):
        note(event.name, **event.data)
        if event.data["seller"] % 25 == 5:
            time.sleep(2 * SLOW_SLICE)

    bus.subscriber("call.uneven", name="uneven", partition="seller", partition_rate_limit="1/h")(sometimes_slow)

    @bus.subscriber("stock.moved", partition="seller", key="item", partition_concurrency=2, threads=4)
    def in_order(event, ctx):
        if event.data["n"] % 7 == 0 and ctx.attempt == 1:
            raise ConnectionError
        write(ctx, f"{event.data['item']} {event.data['n']}")

    @bus.subscriber("item.imported", partition="seller", concurrency=1)
    def imported(event, ctx):
        note("imported", **event.data)


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(tenants)
    shared_site.workers(2)
    return shared_site


def grouped(calls, *fields):
    groups = defaultdict(list)
    for each in calls:
        groups[tuple(each[field] for field in fields)].append(each)
    return groups


def give_each_way_work(site, what, sellers):
    for way in WAYS:
        work = [{"way": way, "seller": each, "kills": (way, n) == ("in_turn", 5)} for n, each in enumerate(sellers)]
        site.bus.emit_many([(f"{what}.{way}", data) for data in work])
    site.settle()
    for way in WAYS:
        assert site.outcomes(f"{what}_{way}").count("done") == len(sellers)
    return site.notes(what)


def test_each_partition_keeps_to_its_concurrency_through_a_kill_and_leaves_no_row(site):
    calls = give_each_way_work(site, "own", "a" * 12 + "b" * 6)

    at_once = {group: most_at_once(its_calls) for group, its_calls in grouped(calls, "way", "seller").items()}
    assert max(at_once.values()) == 2
    assert all(len(each["sellers"]) == 1 for each in calls if each["way"] == "batched")
    site.wait_until(lambda: not site.count(tables.turns))


def test_handlers_of_every_kind_share_a_concurrency_through_a_kill(site):
    assert most_at_once(give_each_way_work(site, "pooled", "a" * 12)) == 3


def assert_within(calls, began, number, period):
    """A call starts some time after its claim, so only the count since a known start is exact."""
    for index, at in enumerate(sorted(each["at"] for each in calls)):
        assert at >= began + index // number * period


def test_handlers_share_a_rate_through_a_kill_and_neither_starves(site):
    began, work = time.time(), [{"seller": n % 3, "kills": n == 8} for n in range(20)]
    site.bus.emit_many([(f"quota.{way}", {"way": way, **data}) for way in ("plain", "parted") for data in work])
    site.settle()

    calls = site.notes("quota")
    assert_within(calls, began, 10, 0.5)
    assert {each["way"] for each in calls[:20]} == {"plain", "parted"}
    assert [site.outcomes(f"quota_{way}").count("done") for way in ("plain", "parted")] == [20, 20]


def test_each_partition_keeps_to_its_rate_through_a_kill_which_is_forgotten_once_it_is_idle(site):
    began = time.time()
    site.bus.emit_many([("call.metered", {"seller": n // 12, "kills": n == 5}) for n in range(36)])
    site.settle()

    for calls in grouped(site.notes("metered"), "seller").values():
        assert_within(calls, began, 4, 0.5)
    assert site.outcomes("metered").count("done") == 36
    site.wait_until(lambda: not site.count(tables.partition_windows) and not site.count(tables.turns))


def test_keys_keep_their_order_across_partitions_priorities_and_retries(site):
    chance, emitted = random.Random(1), defaultdict(list)
    with site.engine.begin() as connection:
        for n in range(120):
            data = {"seller": chance.randrange(4), "item": f"item{chance.randrange(9)}", "n": n}
            site.bus.emit("stock.moved", data, priority=chance.choice(list(Priority)), session=connection)
            emitted[data["item"]].append(n)
    site.settle()

    done = defaultdict(list)
    for item, n in map(str.split, site.effects()):
        done[item].append(int(n))
    assert done == emitted
    site.wait_until(lambda: not site.count(tables.turns))


def test_a_newcomer_passes_a_backlog_that_a_pause_has_held(site):
    operations = Operations(site.bus)
    operations.pause("imported")
    site.bus.emit_many([("item.imported", {"seller": "large"})] * 300 + [("item.imported", {"seller": "small"})])
    site.wait_until(lambda: Counter(each.state for each in site.deliveries("imported")) == {"partitioned": 301})
    assert not site.notes("imported")

    operations.resume("imported")
    site.settle()
    assert {each["seller"] for each in site.notes("imported")[:2]} == {"large", "small"}


def test_a_webhook_that_hangs_delays_only_itself(site):
    with http_server() as dead, http_server() as well:
        dead.answer = HANG
        with site.engine.begin() as connection:
            for _ in range(140):  # more than all the processes have threads
                site.bus.notify(channel="hook", to=dead.url, template="sold", session=connection)
        site.wait_until(lambda: len(dead.requests) >= 8)
        for _ in range(10):
            site.bus.notify(channel="hook", to=well.url, template="sold")
        site.wait_until(lambda: site.outcomes("hook") == ["done"] * 10)
        assert (len(dead.requests), len(well.requests)) == (8, 10)

        dead.answer = (200, {}, b"")
        assert Operations(site.bus).discard(Selection(handler="hook", states=["waiting"])) == 132
        assert not site.count(tables.turns)
        dead.closing.set()
        site.settle()


def test_a_throttled_partition_holds_no_claim_and_raises_no_alarm(site):
    site.bus.emit_many([("call.rationed", {"seller": each}) for each in "aaaab"])
    site.wait_until(lambda: len(site.attempts("rationed")) == 2)

    assert [(each.claim, each.failures) for each in site.deliveries("rationed")] == [(None, 0)] * 3
    status = Operations(site.bus).status()
    (held,) = status.partitions.notable
    assert (status.healthy, held.value, held.waiting) == (True, "a", 3)
    assert held.held_for > 3000


def test_a_delivery_that_is_given_back_unstarted_has_not_spent_its_partitions_rate(site):
    """Quick calls are claimed together, and those behind a slow one are given back."""
    site.bus.emit_many([("call.uneven", {"seller": n % 100}) for n in range(200)])
    site.wait_until(lambda: len(site.attempts("uneven")) >= 100, timeout=20)
    site.wait_until(lambda: {each.state for each in site.deliveries("uneven")} == {"partitioned"})

    assert sorted(each["seller"] for each in site.notes("call.uneven")) == list(range(100))
