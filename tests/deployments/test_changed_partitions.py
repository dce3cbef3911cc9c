"""A deploy may add, change or remove partitions and shared limits while work waits."""

import pytest

from celerybus.operations import Operations
from celerybus.store import tables
from tests.support.scenario import make_bus, note, write

pytestmark = pytest.mark.slow

HELD = {"partition": "seller", "partition_rate_limit": "1/h"}
CHANGES = {
    "added": ({"rate_limit": "1/h"}, {"partition": "seller"}),
    "removed": (HELD, {}),
    "faster": (HELD, HELD | {"partition_rate_limit": "1000/s"}),
    "by_another_field": (HELD, HELD | {"partition": "n"}),
    "keyed": (HELD | {"key": "seller"}, {"key": "seller"}),
}
EVENTS = 30


def subscribe(bus, name, **options):
    def handle(event, ctx):
        write(ctx, f"{name} {event.data['n']}")
        note(name, **event.data)

    bus.subscriber("listed", name=name, **options)(handle)


def before(bus):
    for name, (options, _) in CHANGES.items():
        subscribe(bus, name, **options)
    subscribe(bus, "old_name", **HELD)
    subscribe(bus, "shared", limit=bus.limit("erp", rate_limit="1/h"))


def after(bus):
    for name, (_, options) in CHANGES.items():
        subscribe(bus, name, **options)
    subscribe(bus, "new_name", aliases="old_name", partition="seller")
    subscribe(bus, "shared", limit=bus.limit("erp", concurrency=1))


def hold_a_backlog(site):
    site.deploy(before)
    worker = site.worker()
    site.bus.emit_many([("listed", {"seller": f"s{n % 3}", "n": f"n{n}"}) for n in range(EVENTS)])
    site.wait_until(lambda: len(site.attempts()) == 5 * 3 + 2)
    return worker


def test_a_backlog_is_sorted_again_by_the_new_options_while_an_old_worker_is_still_up(site):
    old = hold_a_backlog(site)
    site.deploy(after)
    site.worker()
    site.wait_until(lambda: len(site.effects()) > 2 * EVENTS)
    old.stop()
    site.settle()

    done = [effect.replace("old_name", "new_name") for effect in site.effects()]
    assert sorted(done) == sorted(f"{name} n{n}" for name in (*CHANGES, "new_name", "shared") for n in range(EVENTS))
    in_line = [each["n"] for each in site.notes("keyed") if each["seller"] == "s0"]
    assert in_line == [f"n{n}" for n in range(0, EVENTS, 3)]
    site.wait_until(lambda: not site.count(tables.turns))


def gather(bus, size):
    @bus.batch_subscriber("listed", partition="seller", size=size, wait="1h")
    def index(events, ctx):
        write(ctx, f"{len(events)} of {events[0].data['seller']}")


def large_batches(bus):
    gather(bus, 100)


def small_batches(bus):
    gather(bus, 3)


def test_a_batch_that_is_gathering_goes_once_a_smaller_size_makes_it_full(production):
    site = production
    site.deploy(large_batches)
    old = site.worker()
    site.bus.emit_many([("listed", {"seller": "a"})] * 3)
    site.wait_until(lambda: any(each.held_for for each in Operations(site.bus).partitions("index").largest))
    old.stop()
    site.deploy(small_batches)
    site.worker()

    site.wait_until(site.effects)
    assert site.effects() == ["3 of a"]


def test_the_workers_options_come_back_after_a_deploy_that_never_started(production):
    site = production
    hold_a_backlog(site)

    def recorded():
        h = tables.handlers.c
        return site.rows(
            tables.handlers.select().with_only_columns(h.scheme, h.partition_fields).where(h.name == "removed")
        )

    held, other = recorded(), make_bus(lambda bus: [subscribe(bus, name) for name in ("removed", "shared")], site.conf)
    other.migrate()
    other.runtime.close()

    site.wait_until(lambda: recorded() == held)
    site.wait_until(lambda: site.count(tables.handlers, tables.handlers.c.shared_limit == "erp") == 1)
    assert [each.waiting for each in Operations(site.bus).partitions("removed").largest] == [9, 9, 9]
