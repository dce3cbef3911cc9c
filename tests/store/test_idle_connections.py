"""The bus's connections after a burst, and an emit that is awaited on one of them."""

import asyncio
from contextlib import ExitStack

from sqlalchemy import text

from celerybus.store import tables
from celerybus.store.backends.postgresql import surplus

OURS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'celerybus' AND datname = current_database()"


def nothing(bus): ...


def test_what_a_burst_opened_is_kept_for_the_next_and_then_closed(production, monkeypatch):
    monkeypatch.setattr(surplus, "_UNUSED_FOR", 0.5)
    engine = production.deploy(nothing).runtime.database.engine
    with ExitStack() as burst:
        for _ in range(12):
            burst.enter_context(engine.connect())
    assert engine.pool.checkedin() == 12
    production.wait_until(lambda: production.rows(text(OURS))[0][0] <= 5)


def test_awaited_emits_are_stored_once_each_side_by_side_and_after_a_cancel_or_a_lost_connection(production):
    bus = production.deploy(nothing)

    async def emit_all():
        ids = [await bus.aemit("a.one") for _ in range(4)]
        ids += await asyncio.gather(*(bus.aemit("a.one") for _ in range(20)))
        cancelled = asyncio.create_task(bus.aemit("a.cancelled"))
        await asyncio.sleep(0)
        cancelled.cancel()
        ids += [await bus.aemit("a.one") for _ in range(2)]
        production.rows(text(OURS.replace("count(*)", "pg_terminate_backend(pid, 5000)")))
        return [*ids, await bus.aemit("a.one")]

    ids = asyncio.run(emit_all())
    assert production.count(tables.events, tables.events.c.name == "a.one") == len(set(ids)) == 27
    assert production.count(tables.events, tables.events.c.id.in_(ids)) == 27
