"""Schedules and `at=`, as an application's tests see them."""

from datetime import UTC, timedelta

import pytest

from celerybus import BusError, PermanentError


@pytest.fixture
def heard(store):
    events = []
    store.bus.subscriber("digest.due", name="hear")(lambda event, ctx: events.append(event))
    return events


def test_advancing_emits_each_tick_with_its_time(testbus, heard):
    bus = testbus.bus
    bus.schedule("digest", "digest.due", {"id": "s_1"}, cron="0 8 * * *", timezone="Asia/Tokyo", metadata={"by": "ada"})
    first = testbus.schedules()["digest"].next_tick
    testbus.advance("3d")
    assert [event.scheduled_for for event in heard] == [first + timedelta(days=days) for days in range(3)]
    assert (first.hour, heard[0].scheduled_for.tzinfo, heard[0].data) == (23, UTC, {"id": "s_1"})
    assert heard[0].metadata == {"by": "ada", "schedule": "digest", "scheduled_for": first}

    testbus.advance("2d", ticks=False)
    testbus.advance("1d")
    assert [event.scheduled_for - first for event in heard[3:]] == [timedelta(days=5)]


@pytest.mark.parametrize("form", ["sync", "awaited", "not awaited"])
def test_a_handlers_schedule_commits_with_it(testbus, heard, form):
    bus = testbus.bus

    def sync(event, ctx):
        ctx.schedule(event.data["id"], "digest.due", event.data, every="1h")
        if event.data["id"] == "bad":
            raise PermanentError

    async def awaited(event, ctx):
        await ctx.aschedule(event.data["id"], "digest.due", event.data, every="1h")
        if event.data["id"] == "bad":
            raise PermanentError

    async def not_awaited(event, ctx):
        with pytest.raises(BusError, match="aunschedule"):
            ctx.unschedule("good")
        sync(event, ctx)

    async def stop(event, ctx):
        assert await ctx.aunschedule(event.metadata["schedule"])

    bus.subscriber("seller.joined")({"sync": sync, "awaited": awaited, "not awaited": not_awaited}[form])
    bus.subscriber("digest.due")(stop)
    testbus.drain()
    bus.emit_many([("seller.joined", {"id": "good"}), ("seller.joined", {"id": "bad"})])
    assert len(testbus.advance("3h", raise_errors=False)) == 1
    assert ([event.data["id"] for event in heard], testbus.schedules()) == (["good"], {})


def test_an_awaited_call_is_not_silently_undone_by_an_earlier_one_that_waits_for_the_commit(testbus, heard):
    bus = testbus.bus

    @bus.workflow
    def open_shop(run):
        pass

    @bus.subscriber("seller.joined")
    async def change_ones_mind(event, ctx):
        ctx.schedule("digest", "digest.due", every="1h")
        with pytest.raises(BusError, match="aschedule"):
            await ctx.aunschedule("digest")
        with pytest.raises(BusError, match="aschedule"):
            await bus.aschedule("digest", "digest.due", every="2h")
        with pytest.raises(BusError, match="aemit"):
            await ctx.acancel(ctx.emit("digest.due", delay="1h"))
        with pytest.raises(BusError, match="astart"):
            await ctx.acancel(ctx.start(open_shop))
        await ctx.aschedule("other", "digest.due", every="2h")
        assert await ctx.acancel(await ctx.aemit("digest.due", delay="1h"))

    testbus.drain()
    bus.emit("seller.joined")
    testbus.drain()
    timetables = {name: each.timetable for name, each in testbus.schedules().items()}
    assert timetables == {"digest": "every 3600 s", "other": "every 7200 s"}


def test_at_holds_from_a_handler_a_run_and_a_branch(testbus, heard):
    bus, at = testbus.bus, testbus.now + timedelta(days=2)

    @bus.workflow
    def branch(run):
        run.emit("digest.due", {"id": "branch"}, at=at)

    @bus.workflow
    def slow(run):
        run.emit("digest.due", {"id": "run"}, at=at)
        run.spawn(branch).result()
        run.sleep("1d")

    @bus.subscriber("sale.planned")
    async def plan(event, ctx):
        ctx.emit("digest.due", {"id": "handler"}, at=at)
        assert await ctx.acancel(await ctx.aemit("digest.due", {"id": "cancelled"}, at=at))
        ctx.start(slow)

    testbus.drain()
    bus.emit("sale.planned")
    testbus.advance("47h")
    assert heard == []
    testbus.advance("61m")
    assert sorted(event.data["id"] for event in heard) == ["branch", "handler", "run"]
    assert heard[0].scheduled_for is None
