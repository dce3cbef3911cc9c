"""What a handler does through `ctx` commits with its delivery, exactly once, or not at all."""

import asyncio

import pytest
from sqlalchemy import func, insert, select

from celerybus import BusError
from celerybus.store import tables
from tests.subscribers.scripts import play, scripted
from tests.support.scenario import effects, note, wait_at, write

EVERY_WAY = "write a, raw b, cte c, connection.write d, emit e, bus.emit f, session.emit g"


def scenario(bus):
    scripted(bus)
    leaked = []

    @bus.subscriber("pause.sync")
    def pause(event, ctx):
        ctx.session.execute(select(effects)).all()
        note("has read")
        wait_at("sync")
        write(ctx, f"saw {ctx.session.scalar(select(func.count()).select_from(effects))}")

    @bus.subscriber("pause.async")
    async def pause_async(event, ctx):
        await ctx.session.execute(select(effects))
        note("has read")
        await asyncio.to_thread(wait_at, "async")
        await write(ctx, f"saw {await ctx.session.scalar(select(func.count()).select_from(effects))}")

    @bus.subscriber("gather.*", max_retries=0, time_limit=8)
    async def gather(event, ctx):
        ways = {"emits": lambda n: ctx.aemit("out.n"), "writes": lambda n: write(ctx, n)}
        await asyncio.gather(*map(ways[event.name.removeprefix("gather.")], range(3)))

    @bus.subscriber("keyed", max_retries=0)
    async def keyed(event, ctx):
        note("ids", ids=[await ctx.aemit("out.k", idempotency_key="k") for _ in range(2)])
        with pytest.raises(BusError, match=r"await ctx\.aemit"):
            ctx.emit("out.k", idempotency_key="k")

    @bus.subscriber("leak", max_retries=0)
    def leak(event, ctx):
        for earlier, session in leaked:
            for use in (lambda c=earlier: c.emit("out.late"), lambda s=session: s.execute(select(1))):
                with pytest.raises(BusError, match="has ended"):
                    use()
            note("refused")
        leaked.append((ctx, ctx.session))


@pytest.mark.parametrize("form", ["sync", "plain", "awaited"])
@pytest.mark.parametrize(
    ("script", "outcomes", "committed"),
    [
        (f"{EVERY_WAY}, commit, fail-once", "retrying done", "abcdefg"),
        (f"{EVERY_WAY}, commit, close, write h, commit, fail", "failed", ""),
        ("cte a, emit b, skip", "skipped", ""),
        ("connection.write a, connection.commit, fail", "failed", ""),
        ("connection.write a, connection.commit", "done", "a"),
        ("write a, emit b, commit, write c, emit d, rollback, write e, emit f", "done", "abef"),
        ("write a, emit b, commit, write c, emit d, close", "done", "ab"),
        ("write a, emit b, rollback", "done", ""),
        ("read, commit, write a, rollback, begin, emit b, write c, commit", "done", "bc"),
        ("savepoint, write a, emit b, release, fail", "failed", ""),
        ("savepoint, emit a, savepoint, write b, emit c, release, undo, savepoint, write d, emit e", "done", "de"),
        ("write a, savepoint, emit b, savepoint, emit c, write d, undo, release", "done", "ab"),
    ],
)
def test_a_handlers_own_commits_rollbacks_and_savepoints_stay_inside_its_delivery(
    site, form, script, outcomes, committed
):
    assert play(site, form, script) == (outcomes, committed)


@pytest.mark.parametrize("form", ["sync", "plain"])
def test_commit_as_raw_sql_is_refused(site, form):
    assert play(site, form, "write a, sql -- now\n commit") == ("retrying failed", "")
    assert "cannot run COMMIT" in site.deliveries()[0].error


@pytest.mark.parametrize("form", ["sync", "async"])
def test_a_handler_that_has_only_read_holds_no_lock_and_can_write_after_others_did(site, form):
    site.bus.emit(f"pause.{form}")
    site.wait_for_notes("has read")
    with site.engine.begin() as connection:
        connection.execute(insert(effects).values(what="meanwhile"))
    site.open(form)
    site.settle()
    assert (site.outcomes(), site.effects()) == (["done"], ["meanwhile", "saw 1"])


def test_emits_that_an_async_handler_gathers_are_all_stored(site):
    site.bus.emit_many([("gather.emits", {})] * 6)
    site.settle()
    assert (site.outcomes(), site.count(tables.events, tables.events.c.name == "out.n")) == (["done"] * 6, 18)


def test_statements_that_an_async_handler_gathers_take_turns_in_one_transaction(site):
    site.bus.emit_many([("gather.writes", {})] * 6)
    site.settle()
    assert (site.outcomes(), len(site.effects())) == (["done"] * 6, 18)


def test_in_an_async_handler_an_emit_with_a_key_must_be_awaited(site):
    site.bus.emit("keyed")
    site.settle()
    assert site.outcomes() == ["done"]
    assert len(set(site.notes("ids")[0]["ids"])) == 1


def test_a_ctx_or_session_that_outlives_its_handler_is_refused(site):
    site.bus.emit_many([("leak", {})] * 2)
    site.settle()
    assert (site.outcomes(), len(site.notes("refused"))) == (["done"] * 2, 1)
