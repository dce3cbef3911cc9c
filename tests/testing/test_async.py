"""The plugin from async tests."""

import asyncio

import pytest
from sqlalchemy import inspect, select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from celerybus import BusError
from celerybus.testing import TestBus
from tests.support.scenario import effects, metadata
from tests.testing.store import OrderPlaced


def test_async_handlers_run_on_the_loop_that_awaits_them_and_sync_ones_on_none(store):
    loops = []

    async def note_loop(event, ctx):
        loops.append(asyncio.get_running_loop())

    store.bus.subscriber("a")(note_loop)
    store.bus.subscriber("b", name="b")(lambda event, ctx: asyncio.run(note_loop(event, ctx)))

    async def test(testbus):
        await store.bus.aemit("a")
        await testbus.adrain()
        await store.bus.aemit_many([("a", {}), ("b", {})])
        testbus.drain()
        assert [loop is asyncio.get_running_loop() for loop in loops] == [True, False, False]

    with TestBus(store.bus) as testbus:
        asyncio.run(test(testbus))


@pytest.mark.parametrize("driver", ["sqlite+aiosqlite", "postgresql+psycopg", "postgresql+asyncpg"])
def test_everything_runs_inside_the_transaction_of_an_async_connection(request, store, tmp_path, driver):
    url = f"{driver}:///{tmp_path}/t.db"
    if "sqlite" not in driver:
        url = request.getfixturevalue("postgres_url").set(drivername=driver)

    async def use(connection, testbus):
        await connection.run_sync(metadata.create_all)
        async with AsyncSession(connection, join_transaction_mode="create_savepoint") as session, session.begin():
            await store.bus.aemit(OrderPlaced(id="1"), session=session)
        await testbus.aredeliver(to="audit")
        await store.bus.astart(store.fulfil, "unpaid")
        await store.bus.aemit("flaky")
        assert len(await testbus.aadvance(30, ticks=False, raise_errors=False)) == 3
        assert (await connection.scalars(select(effects.c.what).order_by(effects.c.id))).all() == [
            *("confirmed 1", "audited order.placed", "audited order.placed"),
            *("reserved unpaid", "released", "attempt 3"),
        ]
        assert await testbus.arun_job("tally") == {"rows": 6}
        assert [run.status for run in await testbus.aruns("fulfil")] == ["compensated"]
        assert len(await testbus.aemitted(OrderPlaced)) == len(testbus.sent()) == 1
        with pytest.raises(BusError, match="use the async forms"):
            testbus.drain()

    async def test():
        engine = create_async_engine(url)
        try:
            async with engine.connect() as connection:
                transaction = await connection.begin()
                async with TestBus(store.bus, connection) as testbus:
                    await use(connection, testbus)
                await transaction.rollback()
                assert await connection.run_sync(lambda sync: inspect(sync).get_table_names()) == []
        finally:
            await engine.dispose()

    asyncio.run(test())
