"""Workers with different code, up together."""

import pytest
from pydantic import BaseModel

from tests.faults.workload import assert_effects, assert_no_attempt_was_spent, emit_numbers
from tests.support.scenario import write


class OldOrder(BaseModel):
    n: int


class NewOrder(BaseModel):
    n: int
    currency: str = "EUR"


def subscribe(bus, name, effect=None, **options):
    @bus.subscriber("order.placed", name=name, **options)
    def subscriber(event, ctx):
        currency = f" {event.data.currency}" if name == "added" else ""
        write(ctx, f"{effect or name} {event.data.n}{currency}")


def old_release(bus):
    bus.event("order.placed")(OldOrder)
    for name in ("kept", "removed"):
        subscribe(bus, name)
    subscribe(bus, "former_name", "renamed")


def new_release(bus):
    bus.event("order.placed")(NewOrder)
    for name in ("kept", "added"):
        subscribe(bus, name)
    subscribe(bus, "new_name", "renamed", aliases="former_name")


@pytest.mark.slow
def test_a_rolling_deploy_adds_renames_and_removes_subscribers_and_changes_a_payload(site):
    old = site.deploy(old_release)
    old_worker = site.worker()
    old.emit_many([OldOrder(n=n) for n in range(10)])
    site.settle()

    new = site.deploy(new_release, migrate=False)
    site.worker()
    for n in range(10, 70, 2):
        old.emit(OldOrder(n=n))
        new.emit(NewOrder(n=n + 1, currency="USD"))
    site.settle()

    old_worker.stop()
    new.emit_many([NewOrder(n=n, currency="USD") for n in range(71, 91, 2)])
    site.wait_until(lambda: len(site.effects()) >= 300 and len(site.deliveries()) == 10, what="the new release's work")

    together, after = list(range(10, 70)), list(range(71, 91, 2))
    assert_effects(
        site,
        [f"{name} {n}" for name in ("kept", "renamed") for n in [*range(10), *together, *after]]
        + [f"removed {n}" for n in range(70)]
        + [f"added {n} {'USD' if n % 2 else 'EUR'}" for n in together + after],
    )
    assert {each.name for each in site.deliveries()} == {"removed"}  # they wait, in case the deploy is rolled back
    assert_no_attempt_was_spent(site)


@pytest.mark.slow
def test_an_old_worker_goes_on_with_a_subscriber_that_the_next_releases_migration_has_renamed(site):
    site.deploy(old_release)
    site.worker()
    site.deploy(new_release).emit(NewOrder(n=1))
    site.wait_until(lambda: "renamed 1" in site.effects(), timeout=20)


def billing(bus):
    @bus.subscriber("work")
    def bill(event, ctx):
        write(ctx, f"bill {event.data['n']}")


def shipping(bus):
    @bus.subscriber("work")
    async def ship(event, ctx):
        await write(ctx, f"ship {event.data['n']}")


@pytest.mark.slow
def test_two_workers_with_nothing_in_common_each_get_their_own_deliveries(site):
    bus = site.deploy(billing)
    workers = [site.worker(ready=False)]
    site.deploy(shipping)
    workers.append(site.worker())
    workers[0].wait_for_log(" ready.")
    emit_numbers(bus, "work", range(100))
    for n in range(100, 110):
        bus.emit("work", {"n": n})
        site.settle()
    assert_effects(site, [f"{name} {n}" for name in ("bill", "ship") for n in range(110)])
    assert not any("unregistered" in worker.log for worker in workers)
