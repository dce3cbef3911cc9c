"""A scenario for faults to strike, and the checks that nothing of it was lost or doubled."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import contextmanager

from sqlalchemy import select

from celerybus.store import tables
from tests.support.scenario import effects, is_open, note, wait_at, write

CHARGED = {"retrying", "crashed", "failed"}


def steady(bus):
    @bus.subscriber("work")
    def plain(event, ctx):
        write(ctx, f"plain {event.data['n']}")

    @bus.subscriber("work")
    async def awaited(event, ctx):
        await write(ctx, f"awaited {event.data['n']}")

    @bus.subscriber("hold")
    def held(event, ctx):
        note("held", attempt=ctx.attempt, key=ctx.idempotency_key)
        wait_at("go")
        write(ctx, f"held {event.data['n']}")

    @bus.subscriber("hold.async")
    async def held_async(event, ctx):
        note("held_async", attempt=ctx.attempt)
        await pass_gate("go")
        await write(ctx, f"held_async {event.data['n']}")

    @bus.subscriber("hold.written")
    def held_written(event, ctx):
        write(ctx, f"held_written {event.data['n']}")
        ctx.session.commit()
        note("held_written", attempt=ctx.attempt)
        wait_at("go")


async def pass_gate(gate):
    while not is_open(gate):
        await asyncio.sleep(0.01)


def emit_numbers(bus, name, numbers, **options):
    return bus.emit_many([(name, {"n": n}) for n in numbers], **options)


def worked(numbers):
    return [f"{name} {n}" for name in ("plain", "awaited") for n in numbers]


def assert_effects(site, expected):
    found, wanted = Counter(site.effects()), Counter(expected)
    assert (wanted - found, found - wanted) == ({}, {}), "(lost, doubled or unexpected)"


def assert_no_attempt_was_spent(site):
    assert [(each.name, each.outcome, each.detail) for each in site.attempts() if each.outcome in CHARGED] == []


def claimed(site):
    return site.count(tables.deliveries, tables.deliveries.c.claim.is_not(None))


def wait_for_more_effects(site, more=20):
    before = site.count(effects)
    site.wait_until(lambda: site.count(effects) >= before + more, what="deliveries to go on")


def executing_pids(site):
    return [pid for (pid,) in site.rows(select(tables.processes.c.pid).where(tables.processes.c.role == "child"))]


@contextmanager
def stream(bus, name="work", burst=5):
    """Emits in the background. Yields the growing list of the numbers that were emitted."""
    emitted, errors, stop = [], [], threading.Event()

    def produce():
        try:
            while not stop.wait(0.05):
                numbers = range(len(emitted), len(emitted) + burst)
                emit_numbers(bus, name, numbers)
                emitted.extend(numbers)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=produce)
    thread.start()
    try:
        yield emitted
    finally:
        stop.set()
        thread.join()
    assert not errors


def outlast(seconds):
    """For a fault whose length is the point of the test."""
    time.sleep(seconds)
