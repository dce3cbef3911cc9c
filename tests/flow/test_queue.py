"""What a claim takes: in the order in which it fell due, and no more bytes than a process can hold."""

import asyncio
import threading
from collections import Counter

import pytest
from sqlalchemy import text

from celerybus import PermanentError
from celerybus.engine import reporting
from celerybus.store import loading
from celerybus.store.sql import clock
from celerybus.testing import TestBus
from tests.operations.stand_ins import fan
from tests.workflows.inline import inline  # noqa: F401

# ruff: noqa: F811


def test_a_retry_queues_behind_what_was_due_before_it(inline):
    bus, calls = inline.bus, []

    @bus.subscriber("send", retry_backoff=0, max_retries=2)
    def send(event, ctx):
        calls.append(event.data["to"])
        clock.offset += 1
        if event.data["to"] == "dead":
            raise TimeoutError

    bus.migrate()
    bus.emit_many([("send", {"to": to}) for to in ["dead"] * 5 + ["good"]])
    inline.drain()
    assert calls[:6] == ["dead"] * 5 + ["good"]


def test_a_debounced_delivery_that_is_due_stays_due_through_further_events(inline):
    bus = inline.bus
    bus.subscriber("updated", name="refresh", key="id", debounce=1, debounce_max=2)(lambda event, ctx: None)
    bus.migrate()
    states = []
    for _ in range(5):
        bus.emit("updated", {"id": 1})
        fan(bus)
        states += [each.state for each in inline.site.deliveries()]
        clock.offset += 0.8
    assert states == ["scheduled"] * 3 + ["ready"] * 2


@pytest.mark.parametrize("kind", ["plain", "async", "batch", "keyed"])
def test_large_payloads_after_small_ones_are_claimed_a_few_at_a_time(inline, monkeypatch, kind):
    bus, seen, loaded = inline.bus, [], []
    load = loading.load_events

    def measured(connection, seqs):
        loaded.append(sum(len(row.payload) for row in load(connection, seqs)))
        return load(connection, seqs)

    async def awaited(event, ctx):
        seen.append(event.data["n"])

    monkeypatch.setattr(loading, "CLAIM_BYTES", 200_000)
    monkeypatch.setattr(loading, "load_events", measured)
    if kind == "batch":
        bus.batch_subscriber("doc", name="index")(lambda events, ctx: seen.extend(each.data["n"] for each in events))
    else:
        function = awaited if kind == "async" else lambda event, ctx: seen.append(event.data["n"])
        bus.subscriber("doc", name="index", key="n" if kind == "keyed" else None)(function)
    monkeypatch.setattr(loading, "_FEW_EVENTS", 4)
    inline.deploy()
    bus.emit_many([("doc", {"n": n}) for n in range(300)])
    inline.drain()
    for n in range(300, 400, 10):
        bus.emit_many([("doc", {"n": each, "body": "x" * 40_000}) for each in range(n, n + 10)])
        bus.emit("other", {"body": "x" * 900_000})
    inline.drain()
    assert sorted(seen) == list(range(400))
    assert 100_000 < max(loaded) < 250_000
    assert set(inline.site.outcomes()) == {"done"}


@pytest.mark.slow
def test_the_wait_for_a_connection_is_not_counted_against_the_time_limit(inline):
    bus = inline.bus

    @bus.subscriber("order.placed", time_limit=2.5, max_retries=0)
    async def erp(event, ctx):
        await ctx.session.execute(text("SELECT 1"))
        await asyncio.sleep(0.4)

    inline.deploy()
    bus.emit_many([("order.placed", {})] * 32)  # four at a time
    inline.drain()
    assert inline.site.outcomes() == ["done"] * 32


class Provider:
    def __init__(self, bus, bad=(), error=ConnectionError, **options):
        self.calls, self.is_down, self.indexed = 0, False, []

        @bus.batch_subscriber("product", size=500, **options)
        def index(events, ctx):
            self.calls += 1
            numbers = [event.data["n"] for event in events]
            if self.is_down or any(n in bad for n in numbers):
                raise error
            self.indexed += numbers


@pytest.mark.parametrize("options", [{}, {"rate_limit": "1000/s"}], ids=["unlimited", "limited"])
def test_a_batch_whose_provider_is_down_backs_off_after_a_few_calls(inline, options):
    provider = Provider(inline.bus, retry_backoff=60, retry_backoff_max=60, **options)
    provider.is_down = True
    inline.deploy()
    inline.bus.emit_many([("product", {"n": n}) for n in range(500)])
    inline.drain(waiting=False)
    assert provider.calls <= (20 if options else 6)
    assert Counter((each.outcome, each.detail) for each in inline.site.attempts()) == {
        ("retrying", "ConnectionError"): 500
    }

    provider.is_down = False
    inline.drain()
    assert sorted(provider.indexed) == list(range(500))


@pytest.mark.parametrize(
    ("bad", "error"),
    [({0}, KeyError), ({0, 1, 30, 63, 64, 99}, KeyError), (set(range(100)) - {57}, PermanentError)],
    ids=["first", "several", "nearly all"],
)
def test_good_events_never_fail_with_the_bad_ones_of_their_batch(embedded, bad, error):
    bus = embedded.deploy(lambda bus: None)
    provider = Provider(bus, bad, error, max_retries=0)
    with TestBus(bus) as testbus:
        bus.emit_many([("product", {"n": n}) for n in range(100)])
        testbus.drain(raise_errors=False)
    assert sorted(provider.indexed) == sorted(set(range(100)) - bad)


def test_a_failure_hook_that_hangs_holds_no_work_up(inline, monkeypatch):
    bus, release, called = inline.bus, threading.Event(), []
    monkeypatch.setattr(reporting, "HOOK_PATIENCE", 0.01)
    bus.on_failure(lambda failure: (called.append(failure), release.wait()))
    bus.subscriber("work", name="fails", max_retries=0)(lambda event, ctx: 1 / 0)
    inline.deploy()
    bus.emit_many([("work", {})] * 20)
    try:
        inline.drain()
        assert inline.site.outcomes() == ["failed"] * 20
        inline.site.wait_until(lambda: len(called) == 8)
    finally:
        release.set()


@pytest.mark.slow
@pytest.mark.parametrize("site", ["production"], indirect=True)
def test_the_connections_of_a_burst_of_async_calls_are_closed_once_it_is_over(inline):
    @inline.bus.subscriber("order.placed")
    async def reads(event, ctx):
        pids.add(await ctx.session.scalar(text("SELECT pg_backend_pid()")))

    pids = set()
    inline.deploy()
    inline.bus.emit_many([("order.placed", {})] * 20)
    inline.drain()
    assert pids
    inline.site.wait_until(lambda: pids.isdisjoint(row.pid for row in inline.site.rows(text("TABLE pg_stat_activity"))))
