"""Event loops, priorities, and events that wait for the first worker."""

import os

import pytest
from pydantic import BaseModel

from celerybus import Priority
from celerybus.events import emit as emits
from celerybus.model.causes import MAX_CHAIN
from celerybus.store import tables
from tests.support.scenario import note, wait_at, write


class Animal(BaseModel):
    name: str


def scenario(bus):
    if "BUS_SCENARIO" in os.environ:  # in the worker: the real limit would take minutes to reach
        emits.MAX_CIRCLING = 2 * MAX_CHAIN
    bus.event("ranked.declared", priority=Priority.HIGH)(Animal)

    def subscribe(events, name, body, **options):
        bus.subscriber(events, name=name, **options)(body)

    subscribe("echo", "echo", lambda event, ctx: ctx.emit("echo"))
    subscribe("ping", "ping", lambda event, ctx: bus.emit("pong"))
    subscribe("split", "split", lambda event, ctx: ctx.emit_many([("split", {})] * 3))
    subscribe("daily", "daily", lambda event, ctx: ctx.emit("daily", delay=86_400))
    subscribe("hold", "hold", lambda event, ctx: (note("holding"), wait_at("hold")))
    subscribe("ranked.*", "plain", lambda event, ctx: write(ctx, f"plain {event.data.name}"))
    subscribe("ranked.*", "low", lambda event, ctx: write(ctx, f"low {event.data.name}"), priority=Priority.LOW)

    @bus.subscriber("pong")
    async def pong(event, ctx):
        ctx.emit("ping")

    @bus.subscriber("page")
    def page(event, ctx):
        if event.data["left"]:
            ctx.emit("page", {"left": event.data["left"] - 1})


@pytest.mark.parametrize(("name", "chain"), [("echo", "echo -> echo -> echo"), ("ping", "ping -> pong -> ping")])
def test_a_loop_is_stopped_and_reported_with_its_chain(site, name, chain):
    first = site.bus.emit(name)
    site.settle()
    (stopped,) = site.deliveries()
    assert site.count(tables.events) == MAX_CHAIN
    assert chain in stopped.error
    assert first in stopped.error
    assert site.outcomes().count("done") == MAX_CHAIN - 1


def test_a_loop_that_branches_is_stopped_long_before_its_chain_is_long(site):
    site.bus.emit("split")
    site.settle()
    assert site.count(tables.events) < 1000
    assert all("has branched" in row.error for row in site.deliveries())
    assert site.deliveries()


def test_a_guarded_re_emit_is_no_loop(site):
    site.bus.emit("page", {"left": 30})
    site.settle()
    assert site.outcomes() == ["done"] * 31


def test_an_event_that_comes_round_slowly_may_go_on_for_ever(site):
    site.bus.emit("daily")
    for lap in range(1, 4):
        site.wait_until(lambda lap=lap: len(site.attempts()) == lap)
        if lap < 3:
            with site.engine.begin() as connection:
                connection.execute(tables.outbox.update().values(due_at=None))
    assert [row.cause.count("daily") for row in site.rows(tables.events.select()) if row.cause] == [0, 0, 0]


def test_an_emit_or_a_subscriber_overrides_the_declared_priority_and_the_less_urgent_of_both_wins(site):
    site.bus.emit("hold")
    site.wait_for_notes("holding")
    site.bus.emit(Animal(name="lowest"), priority=Priority.LOWEST)
    site.bus.emit(Animal(name="declared"))
    site.bus.emit(Animal(name="critical"), priority=Priority.CRITICAL)
    site.wait_until(lambda: len(site.deliveries()) == 7)
    ranks = {
        name: [row.priority for row in sorted(site.deliveries(name), key=lambda row: row.subject)]
        for name in ("plain", "low")
    }
    site.open("hold")
    site.settle()
    assert ranks == {"plain": [2_097_152, 50, 10], "low": [2_097_152, 500, 500]}
    assert len(site.effects()) == 6
