"""A statement that an async handler leaves running ends with the handler."""

import asyncio

from sqlalchemy import text

from tests.support.scenario import write

ENDLESS = text("WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n FROM up) SELECT count(*) FROM up")


def scenario(bus):
    @bus.subscriber("work", max_retries=0)
    async def gathers(event, ctx):
        async def fail():
            await asyncio.sleep(0.2)
            raise ValueError("gave up")

        await write(ctx, "undone")
        slow = ENDLESS if event.data["on_sqlite"] else text("SELECT pg_sleep(600)")
        await asyncio.gather(ctx.session.execute(slow), ctx.session.execute(slow), fail())


def test_a_failed_gather_does_not_wait_for_its_other_statements(site):
    site.bus.emit("work", {"on_sqlite": site.is_sqlite})
    site.settle(timeout=30)

    assert [(each.outcome, "gave up" in each.detail) for each in site.attempts()] == [("failed", True)]
    assert site.effects() == []
