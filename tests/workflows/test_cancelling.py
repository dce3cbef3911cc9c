"""`bus.cancel`, `cancel_on=` and `deadline=`."""

import asyncio

import pytest
from pydantic import BaseModel

from celerybus import BusError, RunFailed
from celerybus.operations import Replay
from celerybus.store import fan_out, tables
from celerybus.store.cursors import START
from celerybus.store.sql import clock
from celerybus.testing.worker import skip_ahead
from tests.workflows.inline import record
from tests.workflows.test_branches import do, undo

UNDONE = ["first", "undo first"]


def declare_reminder(inline, between=lambda run: run.sleep(3600), **options):
    inline.failures = []
    inline.bus.on_failure(inline.failures.append)

    @inline.bus.workflow(**options)
    def remind(run, cart_id):
        run.step(do, "first", compensate=undo)
        between(run)
        run.step(do, "second")

    return remind


def failing(ctx):
    raise OSError


PAUSES = {
    "asleep": lambda run: run.sleep(3600),
    "waiting": lambda run: run.wait_for("never.comes"),
    "backing off": lambda run: run.step(failing, retry_backoff=3600, retry_backoff_max=3600),
}


@pytest.mark.parametrize("pause", PAUSES)
def test_a_cancel_commits_with_its_caller_can_be_repeated_and_is_no_failure(inline, pause):
    bus, remind = inline.bus, declare_reminder(inline, PAUSES[pause])
    run_id = bus.start(remind, "c_1")
    inline.drain(waiting=False)
    inline.failures.clear()
    with inline.site.session() as session:
        assert bus.cancel(run_id, session=session)
    inline.drain(waiting=False)
    assert inline.run(run_id).status == "running"

    with inline.site.session() as session, session.begin():
        assert [bus.cancel(run_id, session=session) for _ in range(2)] == [True, True]
    inline.drain(waiting=False)
    assert (inline.site.effects(), inline.failures, inline.site.count(tables.waits)) == (UNDONE, [], 0)
    assert asyncio.run(bus.acancel(run_id))
    with pytest.raises(RunFailed, match="cancelled: by the application") as raised:
        bus.result(remind, run_id)
    assert (raised.value.cancelled, raised.value.status) == (True, "compensated")


def test_a_cancel_says_when_it_is_too_late(inline):
    bus, remind = inline.bus, declare_reminder(inline)
    run_id, event_id = bus.start(remind, "c_1"), bus.emit("a.b", {}, delay=5)
    inline.drain()
    assert [bus.cancel(each) for each in (run_id, event_id, bus.emit("a.b"), "run_gone", "evt_gone")] == [False] * 5
    assert inline.run(run_id).status == "succeeded"
    with pytest.raises(BusError, match="the id of a run or of a delayed event"):
        bus.cancel("c_1")


def test_a_run_that_is_cancelled_after_its_last_step_does_not_succeed(inline):
    answers = []

    @inline.bus.workflow
    def flow(run):
        run.step(do, "first", compensate=undo)
        run.emit("flow.succeeded")
        answers.append(answers or inline.operations.cancel(run.id))

    inline.bus.start(flow)
    inline.drain()
    assert (inline.site.effects(), inline.emitted(), inline.site.outcomes()) == (UNDONE, [], ["undone"])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_handlers_cancel_is_rolled_back_with_it(inline, is_async):
    bus, remind = inline.bus, declare_reminder(inline)
    run_id = bus.start(remind, "c_1")

    def cancel(event, ctx):
        assert ctx.cancel(run_id) / event.data["n"]

    async def acancel(event, ctx):
        assert await ctx.acancel(run_id) / event.data["n"]

    bus.subscriber("a.b", max_retries=0)(acancel if is_async else cancel)
    for n, status in enumerate(["running", "compensated"]):
        bus.emit("a.b", {"n": n})
        inline.drain(waiting=False)
        assert inline.run(run_id).status == status


def test_a_cancelled_delayed_event_is_never_delivered_not_by_a_replay_either(inline):
    bus = inline.bus
    bus.subscriber("a.b", name="hear")(lambda event, ctx: record(ctx, "heard"))
    event_id = bus.emit("a.b", {}, delay=60)
    assert [bus.cancel(event_id), bus.cancel(event_id)] == [True, True]
    inline.drain()
    assert inline.operations.replay(Replay(subscriber="hear", ids=[event_id])) == 0
    assert inline.site.effects() == []


def test_a_step_in_doubt_is_settled_before_code_may_undo_its_run(inline):
    calls = []

    def charge(ctx) -> str:
        calls.append(ctx.idempotency_key)
        if len(calls) < 3:
            raise TimeoutError
        return do(ctx, "charge")

    remind = declare_reminder(
        inline, lambda run: run.step(charge, compensate=undo, retry_backoff=9, retry_backoff_max=9)
    )
    run_id = inline.bus.start(remind, "c_1")
    inline.drain(waiting=False)
    inline.bus.cancel(run_id)
    inline.drain()
    assert (inline.site.effects(), len(set(calls))) == (["first", "charge", "undo charge", "undo first"], 1)


@pytest.mark.parametrize("comes", ["before the first attempt", "while it sleeps", "and is not fanned out in time"])
def test_an_event_with_the_runs_key_cancels_it(inline, comes):
    bus = inline.bus

    @bus.event("order.placed")
    class OrderPlaced(BaseModel):
        cart_id: int

    remind = declare_reminder(inline, key="cart_id", cancel_on={OrderPlaced: "cart_id", "cart.emptied": "cart"})
    bus.emit(OrderPlaced(cart_id=2))
    run_id, other = bus.start(remind, 1), bus.start(remind, 2)
    if comes != "before the first attempt":
        inline.drain(waiting=False)
    event_id = bus.emit(OrderPlaced(cart_id=1))
    if comes == "and is not fanned out in time":
        with inline.transaction() as connection:
            connection.execute(tables.outbox.delete())
        skip_ahead(bus.runtime.database, 3600)
    inline.drain(waiting=False)
    assert inline.run(run_id).error == f"cancelled: by order.placed ({event_id})"
    inline.drain()
    assert (inline.run(other).status, inline.site.effects().count("second")) == ("succeeded", 1)
    assert (inline.failures, inline.site.count(tables.waits)) == ([], 0)


def test_an_event_from_before_the_start_cancels_nothing_though_it_is_fanned_out_after(inline):
    bus, remind = inline.bus, declare_reminder(inline, key="cart_id", cancel_on={"order.placed": "cart_id"})
    bus.emit("order.placed", {"cart_id": "c_1"})
    with inline.transaction() as connection:
        [backlog] = connection.execute(tables.outbox.delete().returning(tables.outbox)).all()
    run_id = bus.start(remind, "c_1")
    inline.drain(waiting=False)
    with inline.transaction() as connection:
        connection.execute(tables.outbox.insert().values(backlog._asdict()))
        fan_out.next_batch(connection, START)
    inline.drain()
    assert inline.run(run_id).status == "succeeded"


@pytest.mark.parametrize("later", [[None], [{"a.b": "other_id"}], [None, {"a.b": "id"}]], ids=str)
def test_a_cancel_on_ends_with_the_deploy_that_removes_it_and_returns_with_a_rollback(inline, later):
    def deploy(cancel_on):
        inline.bus.workflow(name="other", key="key", cancel_on={"a.b": "id"})(lambda run, key: None)
        return declare_reminder(inline, lambda run: run.sleep(100), key="cart_id", cancel_on=cancel_on)

    run_id = inline.bus.start(deploy({"a.b": "id"}), "c_1")
    inline.drain(waiting=False)
    for cancel_on in later:
        inline.redeploy()
        deploy(cancel_on)
        inline.deploy()
    inline.bus.emit("a.b", {"id": "c_1"})
    inline.drain(waiting=False)
    assert inline.run(run_id).status == ("compensated" if later[-1] == {"a.b": "id"} else "running")


@pytest.mark.parametrize("pause", PAUSES)
def test_a_run_is_undone_at_its_deadline(inline, pause):
    remind = declare_reminder(inline, PAUSES[pause], deadline=60)
    run_id = inline.bus.start(remind, "c_1")
    inline.drain()
    assert (inline.run(run_id).error, inline.site.effects()) == ("cancelled: its deadline passed", UNDONE)
    assert 59 < clock.offset + (inline.run(run_id).finished_at - inline.run(run_id).created_at).total_seconds() < 130
    assert all(each.will_retry for each in inline.failures)


def test_a_run_that_no_worker_began_before_its_deadline_takes_no_step_and_one_in_time_leaves_no_timer(inline):
    remind = declare_reminder(inline, lambda run: None, deadline=60)
    late = inline.bus.start(remind, "c_1")
    clock.offset += 61
    in_time = inline.bus.start(remind, "c_2")
    inline.drain(waiting=False)
    assert [inline.run(each).status for each in (late, in_time)] == ["compensated", "succeeded"]
    assert (inline.site.effects(), inline.site.count(tables.run_signals)) == (["first", "second"], 0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"cancel_on": {"a.b": "id"}}, "needs a key="),
        ({"cancel_on": ["a.b"], "key": "cart_id"}, "must map each event"),
        ({"cancel_on": {"a.*": "id"}, "key": "cart_id"}, "not a valid event name"),
        ({"deadline": 0}, "deadline must be more than 0"),
        ({"once": "paid"}, "once must be True, False or 'succeeded'"),
    ],
)
def test_bad_options_are_refused(inline, options, complaint):
    with pytest.raises(BusError, match=complaint):
        declare_reminder(inline, **options)


@pytest.mark.parametrize("where", ["on a worker", "in the caller"])
def test_a_cancel_just_before_the_end_undoes_that_run_and_none_that_ends_with_it(inline, where):
    @inline.bus.workflow
    def flow(run, what):
        run.step(do, what, compensate=undo)
        if what == "b" and inline.run(run.id).undo_reason is None:
            inline.cancel(run.id)
        return what

    def outcome(call, *args):
        try:
            return call(flow, *args)
        except RunFailed as failed:
            return failed.cancelled

    if where == "on a worker":
        run_ids = [inline.bus.start(flow, what) for what in "abc"]
        inline.drain()
        outcomes = [outcome(inline.bus.result, each) for each in run_ids]
    else:
        outcomes = [outcome(inline.bus.run, what) for what in "abc"]
    assert (outcomes, sorted(inline.site.effects())) == (["a", True, "c"], ["a", "b", "c", "undo b"])
    assert sorted(inline.site.outcomes("flow")) == ["done", "done", "undone"]
