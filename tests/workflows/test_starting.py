"""Starting runs: transactions, keys and bad input."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from uuid import UUID

import pytest
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession

from celerybus import BusError
from celerybus.store import pruning, tables
from celerybus.store.sql import clock
from tests.workflows.inline import record


def declare(inline, **options):
    @inline.bus.workflow(**options)
    def flow(run, order_id, note: dict | None = None):
        run.step(record, order_id)

    return flow


def test_a_run_exists_exactly_when_its_transaction_commits(inline):
    bus, flow = inline.bus, declare(inline)
    inline.deploy()
    with inline.site.session() as session:
        bus.start(flow, "rolled back", session=session)
        session.rollback()
        bus.start(flow, "kept", session=session)
        with session.begin_nested() as savepoint:
            bus.start(flow, "rolled back", session=session)
            savepoint.rollback()
        session.commit()

    async def from_async_code():
        engine = bus.runtime.database.async_engine(1)
        async with AsyncSession(engine) as session:
            await bus.astart(flow, "rolled back", session=session)
            await session.rollback()
            await bus.astart(flow, order_id="async", session=session)
            await session.commit()
        await bus.astart(flow, "alone")
        await engine.dispose()

    asyncio.run(from_async_code())
    inline.drain()
    assert inline.site.effects() == ["kept", "async", "alone"]


def test_a_subscriber_that_retries_starts_one_run_at_its_own_priority(inline):
    flow = declare(inline)

    @inline.bus.subscriber("order.placed")
    def begin(event, ctx):
        ctx.start(flow, "a")
        assert ctx.attempt == 2

    inline.deploy()
    event_id = inline.bus.emit("order.placed", priority=10)
    inline.drain()
    assert [(run.priority, run.causation_id) for run in inline.site.rows(tables.runs.select())] == [(10, event_id)]


def test_a_key_has_one_unfinished_run_however_many_start_it_at_once(inline):
    flow = declare(inline, key="order_id")
    inline.deploy()
    with ThreadPoolExecutor(6) as threads:
        (first,) = set(threads.map(lambda order_id: inline.bus.start(flow, order_id), [7, "7"] * 6))
    others = {inline.bus.start(flow, order_id) for order_id in (UUID(int=7), date(2030, 1, 2))}
    inline.drain()
    assert len({first, *others, inline.bus.start(flow, 7)}) == 4


@pytest.mark.parametrize("key", ["order_id", None])
def test_once_means_one_run_ever_even_after_pruning(inline, key):
    flow = declare(inline, key=key, once=True)
    first = inline.bus.start(flow, "a")
    other = inline.bus.start(flow, "b", {"x": 1, "y": 2})
    inline.drain()
    clock.offset += 100
    list(pruning.prune(inline.bus.runtime.database, 1))
    assert inline.bus.start(flow, "a") == inline.bus.start(flow, order_id="a", note=None) == first
    assert inline.bus.start(flow, "b", {"y": 2, "x": 1}) == other != first
    inline.drain()
    assert inline.site.effects() == ["a", "b"]


class Basket(BaseModel):
    quantities: dict[str, int]


def test_once_ignores_the_order_of_a_dict_inside_a_model_or_a_tuple(inline):
    @inline.bus.workflow(once=True)
    def flow(run, basket: Basket, *notes):
        run.step(record, "ran")

    one_way, other_way = {"x": 1, "y": 2}, {"y": 2, "x": 1}
    first = inline.bus.start(flow, Basket(quantities=one_way), one_way)
    assert inline.bus.start(flow, Basket(quantities=other_way), one_way) == first
    assert inline.bus.start(flow, Basket(quantities=one_way), other_way) == first
    assert inline.bus.start(flow, Basket(quantities={"x": 2, "y": 1}), one_way) != first
    inline.drain()
    assert inline.site.effects() == ["ran", "ran"]


def test_a_bad_start_or_declaration_is_refused_before_anything_is_written(inline):
    bus, flow = inline.bus, declare(inline, key="order_id")
    inline.deploy()

    async def not_plain(run): ...

    refusals = {
        "record is not a workflow": lambda: bus.start(record),
        "missing a required argument": lambda: bus.start(flow),
        "does not fit its annotation": lambda: bus.start(flow, 1, "text"),
        "must be a string, an integer or a UUID": lambda: bus.start(flow, None),
        "cannot be stored": lambda: bus.start(flow, object()),
        "no such parameter": lambda: declare(inline, key="order", name="other"),
        "must be a plain `def`": lambda: bus.workflow(not_plain),
    }
    for message, call in refusals.items():
        with pytest.raises(BusError, match=message):
            call()
    assert inline.site.count(tables.runs) == 0
