"""`bus.run` and `bus.result`, with no worker."""

import asyncio
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from decimal import Decimal

import pytest
from pydantic import BaseModel, SecretStr
from sqlalchemy import select

from celerybus import BusError, PermanentError, RunFailed, RunPending
from celerybus.operations import Selection
from celerybus.store import tables
from celerybus.testing import TestBus
from celerybus.workflows import local_worker
from tests.support.scenario import effects, write
from tests.workflows.test_branches import do, undo


class Order(BaseModel):
    cart_id: str
    total: Decimal


class Declined(PermanentError):
    def __init__(self, *, code):
        super().__init__(f"the bank says {code}")
        self.code = code


def declare_checkout(bus, charge=lambda ctx: None, **options):
    @bus.workflow(**options)
    def check_out(run, cart_id: str) -> Order:
        run.step(do, f"reserve {cart_id}", compensate=undo)
        run.step(charge, name="charge")
        run.emit("order.placed", {"id": cart_id})
        return Order(cart_id=cart_id, total=Decimal("9.90"))

    return check_out


def raising(*errors):
    left = list(errors)

    def charge(ctx):
        if left:
            raise left.pop(0)

    return charge


def test_it_returns_the_typed_result_and_stores_it(inline):
    bus, check_out = inline.bus, declare_checkout(inline.bus, raising(OSError(), OSError()))
    order = bus.run(check_out, "c_1")
    assert order == Order(cart_id="c_1", total=Decimal("9.90")) == asyncio.run(bus.arun(check_out, cart_id="c_1"))
    run_id = inline.site.rows(select(tables.runs.c.id))[0].id
    assert bus.result(check_out, run_id) == asyncio.run(bus.aresult(check_out, run_id)) == order
    assert (inline.emitted(), inline.site.deliveries()) == (["order.placed"] * 2, [])
    assert inline.site.outcomes() == ["retrying", "retrying", "done", "done"]


def test_after_a_failure_it_compensates_and_raises_with_the_steps_own_exception(inline):
    declined, failures = Declined(code=51), []
    inline.bus.on_failure(failures.append)
    check_out = declare_checkout(inline.bus, raising(OSError(), declined), key="cart_id", once=True)
    with pytest.raises(RunFailed, match="charge failed: Declined: the bank says 51") as raised:
        inline.bus.run(check_out, "c_1")
    assert raised.value.__cause__ is declined is failures[-1].error
    assert inline.site.effects() == ["reserve c_1", "undo reserve c_1"]
    assert vars(pickle.loads(pickle.dumps(raised.value))) == vars(raised.value)

    with pytest.raises(RunFailed) as again:
        inline.bus.run(check_out, "c_1")
    cause = again.value.__cause__
    assert (again.value.run_id, type(cause), cause.code, str(cause)) == (
        raised.value.run_id,
        Declined,
        51,
        str(declined),
    )


@pytest.mark.parametrize("key", ["cart_id", None])
def test_once_succeeded_lets_a_declined_cart_be_tried_again_and_a_paid_one_never(inline, key):
    bus, check_out = inline.bus, declare_checkout(inline.bus, raising(Declined(code=5)), key=key, once="succeeded")
    with pytest.raises(RunFailed):
        bus.run(check_out, "c_1")
    assert bus.run(check_out, "c_1") == bus.run(check_out, "c_1")
    inline.prune()
    with pytest.raises(BusError, match="has succeeded, but so long ago that its result has been pruned"):
        bus.run(check_out, "c_1")
    assert inline.site.effects() == ["reserve c_1", "undo reserve c_1", "reserve c_1"]


def test_once_succeeded_keeps_the_key_of_a_cart_that_may_have_been_paid(inline):
    check_out = declare_checkout(inline.bus, raising(TimeoutError()), key="cart_id", once="succeeded", max_retries=0)
    for _ in range(2):
        with pytest.raises(RunFailed, match="charge was not undone, and its outcome is unknown"):
            inline.bus.run(check_out, "c_1")
    assert inline.site.count(tables.runs) == 1


def test_no_step_starts_after_an_event_that_cancels_the_run_has_committed(inline):
    @inline.bus.workflow(key="cart_id", cancel_on={"cart.emptied": "id"})
    def flow(run, cart_id, timeout=5):
        run.step(lambda ctx: ctx.emit("cart.emptied", {"id": cart_id}))
        run.step(do, "too late")

    with pytest.raises(BusError, match="own `timeout` by position"):
        inline.bus.run(flow, "c_1", timeout=9)
    with pytest.raises(RunFailed, match=r"cancelled: by cart\.emptied"):
        inline.bus.run(flow, "c_1", 9, timeout=30)
    assert inline.site.effects() == []


def test_an_exception_is_stored_without_the_runs_secrets(inline):
    def charge(ctx, card: SecretStr):
        raise Declined(code=card.get_secret_value())

    @inline.bus.workflow
    def flow(run, card: SecretStr):
        run.step(charge, card)

    run_id = inline.bus.start(flow, SecretStr("hush"))
    inline.drain()
    with pytest.raises(RunFailed) as raised:
        inline.bus.result(flow, run_id)
    assert (str(raised.value.__cause__), vars(raised.value.__cause__)) == ("the bank says **********", {})


@pytest.mark.slow
def test_a_key_that_the_callers_own_transaction_holds_is_refused(production):
    bus = production.deploy(lambda bus: None)
    check_out = declare_checkout(bus, key="cart_id")
    bus.migrate()
    with production.session() as session:
        bus.start(check_out, "c_1", session=session)
        with pytest.raises(BusError, match="commit it first"):
            bus.run(check_out, "c_1", timeout=0.1)


def test_calls_with_one_key_at_one_time_get_one_runs_result(inline):
    bus = inline.bus

    @bus.workflow(key="cart_id", once="succeeded")
    def check_out(run, cart_id: str) -> str:
        run.step(lambda ctx: time.sleep(0.1))
        return run.step(do, run.id)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: bus.run(check_out, "c_1"), range(8)))
    assert list(set(results)) == inline.site.effects()


@pytest.mark.parametrize("pause", ["sleep", "back off", "wait", "slow step"])
def test_past_the_timeout_workers_take_it_over(inline, pause):
    bus, gate = inline.bus, threading.Event()
    flaky = raising(OSError())

    @bus.workflow
    def flow(run) -> str:
        match pause:
            case "sleep":
                run.sleep(600)
            case "back off":
                run.step(flaky, retry_backoff=600, retry_backoff_max=600)
            case "wait":
                run.wait_for("a.b", timeout=600)
            case "slow step":
                run.step(lambda ctx: gate.wait(30))
        return run.step(do, "last")

    with pytest.raises(RunPending, match="is still running") as raised:
        bus.run(flow, timeout=100 if pause in ("sleep", "back off") else 0.3)  # it does not wait in vain
    gate.set()
    inline.site.wait_until(lambda: [each.claim for each in inline.site.deliveries()] == [None])
    assert inline.site.effects() == []
    inline.drain()
    assert bus.result(flow, raised.value.run_id) == "last"


def test_within_the_timeout_it_sleeps_waits_and_runs_its_branches_itself(inline):
    bus = inline.bus

    async def double(ctx, number: int) -> int:
        await write(ctx, number)
        return 2 * number

    @bus.workflow
    def flow(run) -> list[int]:
        run.sleep(0.05)
        return run.map(double, run.wait_for("a.b").data["numbers"], concurrency=2)

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(bus.run, flow)
        inline.site.wait_until(lambda: inline.site.count(tables.waits))
        bus.emit("a.b", {"numbers": [1, 2, 3]})
        assert result.result() == [2, 4, 6]


def test_its_deadline_and_time_limit_hold_with_no_worker(inline):
    @inline.bus.workflow(deadline=0.2)
    def late(run):
        run.wait_for("a.b")

    def spin(ctx):
        while True:
            time.sleep(0.001)

    @inline.bus.workflow(time_limit=0.2, max_retries=0)
    def stuck(run):
        run.step(spin)

    with pytest.raises(RunFailed, match="deadline"):
        inline.bus.run(late)
    with pytest.raises(RunFailed, match="TimeLimitExceeded"):
        inline.bus.run(stuck)


def test_a_held_run_is_pending_since_it_may_yet_succeed(inline):
    error = TimeoutError()
    charge = raising(error)

    @inline.bus.workflow
    def flow(run) -> int:
        run.step(charge, on_unknown="hold", max_retries=0)
        return 1

    with pytest.raises(RunPending, match="waits for a person") as raised:
        inline.bus.run(flow)
    assert (raised.value.status, raised.value.__cause__) == ("held", error)
    inline.operations.retry(Selection(ids=[raised.value.run_id]))
    inline.drain()
    assert inline.bus.result(flow, raised.value.run_id) == 1


def test_it_keeps_a_workflows_concurrency_and_its_pause(inline):
    bus, inside, most = inline.bus, [], []

    def charge(ctx):
        inside.append(1)
        time.sleep(0.03)
        most.append(len(inside))
        inside.pop()

    check_out = declare_checkout(bus, charge, concurrency=2)

    async def six():
        return await asyncio.gather(*(bus.arun(check_out, str(each)) for each in range(6)))

    assert [each.cart_id for each in asyncio.run(six())] == list("012345")
    assert max(most) <= 2
    inline.operations.pause("check_out")
    with pytest.raises(RunPending):
        bus.run(check_out, "paused", timeout=0.1)
    assert len(most) == 6


def test_calls_leave_no_thread_or_connection_behind_and_an_idle_process_has_none(inline, monkeypatch):
    monkeypatch.setattr(local_worker, "_IDLE", 1.0)
    bus, tenant = inline.bus, ContextVar("tenant", default=None)
    check_out = declare_checkout(bus, lambda ctx: write(ctx, tenant.get()) and None)
    tenant.set("the caller's")
    before = set(threading.enumerate())
    for each in range(40):
        bus.run(check_out, str(each))
    assert len(set(threading.enumerate()) - before) < 12
    assert "the caller's" not in inline.site.effects()
    inline.site.wait_until(lambda: not inline.site.count(tables.processes))
    inline.site.wait_until(lambda: len(set(threading.enumerate()) - before) <= 1)  # the wake-up sender
    assert bus.runtime.database.engine.pool.checkedout() == 0
    assert bus.run(check_out, "later").cart_id == "later"


def test_it_is_refused_where_it_could_deadlock(inline):
    bus, check_out = inline.bus, declare_checkout(inline.bus)
    bus.subscriber("a.b", name="runs", max_retries=0)(lambda event, ctx: bus.run(check_out, "c_1"))
    bus.subscriber("a.b", name="waits", max_retries=0)(lambda event, ctx: bus.result(check_out, "run_1"))
    bus.emit("a.b")
    inline.drain()
    assert all("in a handler or a step" in each.error for each in inline.site.deliveries())
    with inline.site.session() as session:
        with pytest.raises(BusError, match="takes no session="):
            bus.run(check_out, "c_1", session=session)
        if inline.site.is_sqlite:
            session.execute(effects.insert().values(what="uncommitted"))
            with pytest.raises(BusError, match="commit it first"):
                bus.run(check_out, "c_1")
    assert (len(inline.site.deliveries()), inline.site.count(tables.runs)) == (2, 0)


def test_a_result_that_cannot_be_stored_fails_no_run_and_a_wrong_id_is_refused(inline):
    bus, check_out = inline.bus, declare_checkout(inline.bus)

    @bus.workflow
    def untyped(run):
        return Order(cart_id="c_1", total=1)

    run_id = bus.start(untyped)
    inline.drain()
    with pytest.raises(BusError, match=r"has succeeded, but its result could not be stored.*needs an annotation"):
        bus.result(untyped, run_id)
    with pytest.raises(BusError, match="is a run of the workflow untyped, not of the workflow check_out"):
        bus.result(check_out, run_id)
    with pytest.raises(BusError, match="There is no run 'run_0'"):
        bus.result(check_out, "run_0")


def test_under_testbus_it_runs_on_the_tests_clock(embedded):
    bus = embedded.deploy(lambda bus: None)
    loops = []

    async def charge(ctx):
        loops.append(asyncio.get_running_loop())

    @bus.workflow
    def flow(run, pause: float) -> str:
        run.step(charge)
        run.sleep(pause)
        return run.step(lambda ctx: "done", name="last")

    async def from_a_request():
        return await bus.arun(flow, 0), asyncio.get_running_loop()

    with TestBus(bus) as testbus:
        assert bus.run(flow, 3000, timeout=3600) == "done"
        assert asyncio.run(from_a_request()) == ("done", loops[-1])
        with pytest.raises(RunPending) as asleep:
            bus.run(flow, 3000)
        testbus.crash_after(charge)
        with pytest.raises(RunPending) as crashed:
            bus.run(flow, 0)
        with pytest.raises(RunPending):
            bus.result(flow, crashed.value.run_id)
        testbus.advance(3000)
        assert {bus.result(flow, each.value.run_id) for each in (asleep, crashed)} == {"done"}
    assert embedded.count(tables.runs) == 0
