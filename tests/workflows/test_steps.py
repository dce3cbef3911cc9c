"""Steps: their commits, retries, time limits and keys."""

import asyncio
import time
from datetime import timedelta
from decimal import Decimal

import pytest
from sqlalchemy import event

from celerybus import RetryLater
from celerybus.store.sql import clock
from tests.support.scenario import write
from tests.workflows.inline import crash


def test_each_step_has_its_own_retries_and_one_key_for_all_its_attempts(inline):
    calls = []

    def flaky(ctx, name, failures):
        calls.append((name, ctx.attempt, ctx.idempotency_key))
        write(ctx, name)
        if ctx.attempt <= failures:
            raise ConnectionError

    @inline.bus.workflow(max_retries=2)
    def flow(run):
        run.step(flaky, "a", 2)
        run.step(flaky, "b", 4, max_retries=4)
        run.step(flaky, "c", 9, autoretry_for=KeyError)

    run_id = inline.bus.start(flow)
    inline.drain()
    assert [f"{name}{attempt}" for name, attempt, _ in calls] == ["a1", "a2", "a3", "b1", "b2", "b3", "b4", "b5", "c1"]
    assert len({key for *_, key in calls}) == len({(name, key) for name, _, key in calls}) == 3
    assert inline.site.effects() == ["a", "b"]
    assert inline.run(run_id).status == "compensated"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_hangs_meets_its_own_time_limit(inline, is_async):
    def hang(ctx):
        write(ctx, "hung")
        time.sleep(100)

    async def hang_async(ctx):
        await write(ctx, "hung")
        await asyncio.sleep(100)

    @inline.bus.workflow
    def flow(run):
        run.step(lambda ctx: 1, compensate=lambda ctx, result: write(ctx, f"undone {result}"))
        run.step(hang_async if is_async else hang, time_limit=0.5, max_retries=1)

    run_id = inline.bus.start(flow)
    inline.drain()
    assert inline.site.outcomes() == ["retrying", "undone"]
    assert "time limit of 0.5 s" in inline.run(run_id).error
    assert inline.site.effects() == ["undone 1"]


def test_an_async_step_commits_its_writes_and_emits_once(inline):
    async def pay(ctx) -> Decimal:
        await write(ctx, "paid")
        ctx.emit("payment.captured")
        await ctx.async_session.commit()
        if ctx.attempt == 1:
            raise ConnectionError
        return Decimal("2.50")

    @inline.bus.workflow
    def flow(run):
        run.step(lambda ctx, amount: write(ctx, repr(amount)).rowcount, run.step(pay))

    inline.bus.start(flow)
    inline.drain()
    assert (inline.site.effects(), inline.emitted()) == (["paid", "Decimal('2.50')"], ["payment.captured"])


def test_an_iterator_reaches_its_step_unread(inline):
    @inline.bus.workflow
    def flow(run):
        run.step(lambda ctx, numbers: write(ctx, sum(numbers)).rowcount, (number for number in (1, 2)))

    inline.bus.start(flow)
    inline.drain()
    assert inline.site.effects() == ["3"]


def test_a_step_that_raises_after_its_commit_counts_as_done(inline):
    def reserve(ctx):
        write(ctx, "reserved")
        event.listen(ctx.session, "after_commit", lambda session: 1 / 0)

    @inline.bus.workflow(max_retries=0)
    def flow(run):
        run.step(reserve)

    run_id = inline.bus.start(flow)
    inline.drain()
    assert (inline.run(run_id).status, inline.site.effects()) == ("succeeded", ["reserved"])


def test_no_except_or_finally_block_runs_a_step_while_an_earlier_one_waits(inline):
    troubles = [crash, lambda: 1 / 0, lambda: (_ for _ in ()).throw(RetryLater(5)), int]
    calls = []

    @inline.bus.workflow
    def flow(run):
        try:
            run.step(lambda ctx: troubles.pop(0)(), name="troubled")
        except Exception:
            calls.append("caught")
        finally:
            run.step(lambda ctx: calls.append(len(troubles)), name="tidy")

    inline.bus.start(flow)
    inline.drain()
    assert calls == [0]


def test_a_sleep_holds_no_claim_and_is_not_begun_again_by_a_resume(inline):
    @inline.bus.workflow
    def flow(run):
        run.sleep(0)
        run.sleep(timedelta(days=3))
        run.emit("reminder.due")
        run.step(lambda ctx: 1 // (ctx.attempt - 1))

    run_id = inline.bus.start(flow)
    inline.drain(waiting=False)
    clock.offset += timedelta(days=2.9).total_seconds()
    inline.drain(waiting=False)
    assert [(each.state, each.claim, each.failures) for each in inline.site.deliveries()] == [("scheduled", None, 0)]
    assert inline.emitted() == []
    inline.drain()
    assert round(clock.offset / 86_400, 1) == 3
    assert (inline.run(run_id).status, inline.emitted()) == ("succeeded", ["reminder.due"])


def test_an_event_loop_that_fails_to_start_costs_a_retry_and_strands_no_run(inline, monkeypatch):
    database, errors = inline.bus.runtime.database, [ImportError("no async driver")]
    real = database.async_engine

    def async_engine(connections):
        if errors:
            raise errors.pop()
        return real(connections)

    async def answer(ctx):
        return 42

    monkeypatch.setattr(database, "async_engine", async_engine)
    flow = inline.bus.workflow(name="flow")(lambda run: run.step(answer))
    run_id = inline.bus.start(flow)
    inline.drain()
    assert inline.bus.result(flow, run_id, timeout=0) == 42
    assert [each.outcome for each in inline.site.attempts("flow")] == ["retrying", "done"]
