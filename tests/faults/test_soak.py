"""Under steady work with a short retention, nothing grows."""

from contextlib import suppress

import psutil
import pytest
from redis import Redis
from sqlalchemy import select

from celerybus.store import tables
from tests.faults.workload import emit_numbers
from tests.support.scenario import write

ROUNDS, EVENTS = 12, 200
MEGABYTE = 2**20
HISTORY = [
    tables.events,
    tables.references,
    tables.attempts,
    tables.packs,
    tables.notifications,
    tables.runs,
    tables.steps,
]


def churn(bus):
    @bus.channel("sms")
    def sms(notification):
        return "sent"

    def step(ctx):
        return 1

    @bus.workflow
    def flow(run):
        run.step(step)

    @bus.subscriber("work", key="n")
    def plain(event, ctx):
        if event.data["n"] % 20 == 0:
            if ctx.attempt == 1:
                raise ValueError("x" * 1000)
            ctx.notify(to="+15550100", channel="sms", template="hello")
            ctx.start(flow)

    @bus.subscriber("work")
    async def awaited(event, ctx):
        await ctx.session.execute(select(1))

    @bus.batch_subscriber("work", size=100)
    def batched(events, ctx):
        write(ctx, len(events))


def memory_of(worker):
    total = 0
    for process in worker.family():
        with suppress(psutil.NoSuchProcess):
            total = max(total, process.memory_info().rss)
    return total


def broker_size(site):
    """Keys and messages on Redis; pages of the embedded broker's file."""
    if site.is_sqlite:
        return (site.folder / "broker.db").stat().st_size // 4096
    with Redis.from_url(site.broker_url) as client:
        return client.dbsize() + sum(client.llen(key) for key in client.scan_iter(_type="list"))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_tables_the_broker_and_worker_memory_level_off(site):
    bus = site.deploy(churn, bus_retention=1)
    worker = site.worker()
    samples = []
    for number in range(ROUNDS):
        for start in range(number * EVENTS, (number + 1) * EVENTS, 20):
            emit_numbers(bus, "work", range(start, start + 20))
        site.settle()
        site.wait_until(lambda: not any(map(site.count, HISTORY)), what="finished work to be pruned")
        assert site.count(tables.processes) <= len(worker.family())  # spare processes come and go
        rows = sum(map(site.count, set(tables.metadata.sorted_tables) - {tables.statistics, tables.processes}))
        samples.append((rows, broker_size(site), memory_of(worker)))

    assert sum(map(int, site.effects())) == ROUNDS * EVENTS
    rows, broker, memory = (last - warm for warm, last in zip(samples[ROUNDS // 3], samples[-1], strict=True))
    assert rows <= 5, samples
    assert broker <= 12, samples
    assert memory < 8 * MEGABYTE, samples
