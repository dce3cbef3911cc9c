"""Retention: a real worker does the work, and then this process moves its clock on and prunes."""

import pytest
from sqlalchemy import select

from celerybus import PermanentError, RetryLater
from celerybus.store import handlers, pruning, tables
from celerybus.store.sql import clock
from celerybus.store.tables import Kind

DAY = 86_400
WEEK = 7 * DAY


def shop(bus):
    bus.add_channel("sms", lambda notification: "sent")

    @bus.workflow(key="order_id", once=True)
    def welcome(run, order_id: str): ...

    @bus.workflow(key="order_id")
    def restock(run, order_id: str): ...

    @bus.subscriber("order.*")
    def handle(event, ctx):
        if event.name == "order.failing":
            raise PermanentError("no")
        if event.name == "order.waiting":
            raise RetryLater(100 * DAY)
        if event.name == "order.placed":
            ctx.notify(to="+15550100", channel="sms", template="thanks", data={"a": 1}, resource_id="o", once=True)
            ctx.notify(to="+15550100", channel="sms", template="offer", once_per=DAY)
            ctx.notify(to="+15550100", channel="sms", template="plain")
            ctx.start(welcome, "o")
            ctx.start(restock, "o")


def prune(bus):
    return [number for kind, number in pruning.prune(bus.runtime.database, WEEK) if kind is Kind.SUBSCRIBER]


@pytest.mark.slow
def test_finished_work_goes_in_batches_and_unfinished_work_failed_work_and_once_keys_stay(site, monkeypatch):
    bus = site.deploy(shop)
    for name in ("failing", "waiting", "placed"):
        bus.emit(f"order.{name}", {"id": name})
    bus.emit("order.delayed", {"id": "delayed"}, delay=100 * DAY)
    bus.emit("nobody.listens", {"id": "unwanted"}, idempotency_key="k")
    bus.emit_many([("order.viewed", {"id": number}) for number in range(10)])
    worker = site.worker(concurrency=1)
    site.wait_until(lambda: len(site.attempts()) == 13 + 3 + 2)
    worker.stop()
    bus.emit("order.unseen", {"id": "unseen"})
    first_run = site.rows(select(tables.runs.c.id).where(tables.runs.c.once))[0].id
    monkeypatch.setattr(pruning, "BATCH", 5)

    monkeypatch.setattr(clock, "offset", WEEK - 600)
    assert sum(prune(bus)) == 0
    assert site.count(tables.notifications) == 3

    monkeypatch.setattr(clock, "offset", WEEK + 600)
    assert [number for number in prune(bus) if number] == [2, 5, 5]
    kept = ["delayed", "failing", "unseen", "waiting"]
    assert sorted(row.name for row in site.rows(select(tables.events))) == [f"order.{name}" for name in kept]
    assert sorted(row.reference for row in site.rows(select(tables.references))) == kept
    assert sorted(site.outcomes()) == ["failed", "postponed"]
    assert sorted(row.state for row in site.deliveries()) == ["failed", "scheduled"]
    assert site.count(tables.unwanted) == 0
    assert [(each.template, each.data) for each in bus.notifications()] == [("thanks", {})]

    monkeypatch.setattr(clock, "offset", 50 * DAY)
    assert sum(prune(bus)) == 0
    bus.notify(to="+15550100", channel="sms", template="thanks", resource_id="o", once=True)
    assert bus.start(bus.runtime.handlers.get(Kind.WORKFLOW, "welcome").function, "o") == first_run
    assert (site.count(tables.notifications), site.count(tables.runs), len(site.deliveries())) == (1, 1, 2)


@pytest.fixture
def sweep(site, monkeypatch):
    """What a worker with only `keeper`, on only `order.*`, does at a later time."""

    def before(bus):
        bus.subscriber(["order.*", "dropped.*"], name="keeper")(lambda event, ctx: None)
        bus.subscriber("*", name="temporary")(lambda event, ctx: None)

    runtime = site.deploy(before).runtime

    def at(offset, *others):
        monkeypatch.setattr(clock, "offset", offset)
        live = {"keeper": ["order.*"], **dict(others)}
        with runtime.database.transaction() as connection:
            handlers.confirm(connection, {runtime.handlers.get(Kind.SUBSCRIBER, name).id: live[name] for name in live})
            return handlers.retire_missing(connection, unseen_for=30, retention=WEEK)

    return at


def test_a_subscription_that_no_worker_has_any_more_ends(site, sweep):
    assert sweep(60) == []
    assert sweep(600) == [("keeper", "dropped.*")]
    assert sweep(WEEK) == []
    assert sweep(WEEK + 600) == [("temporary", "*")]
    assert [row.pattern for row in site.rows(select(tables.subscriptions))] == ["order.*"]


def test_time_without_any_worker_does_not_count_and_a_returning_worker_keeps_its_subscription(sweep):
    assert sweep(10 * WEEK) == []
    assert sweep(10 * WEEK + 5, ("temporary", ["*"])) == []
    assert ("temporary", "*") not in sweep(12 * WEEK)
