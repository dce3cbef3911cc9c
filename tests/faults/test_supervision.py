"""Life and death are judged from outside the process, and only the guilty delivery is charged."""

import asyncio
import ctypes
import os
import signal
import subprocess
import time

import pytest
from sqlalchemy import select

from celerybus.engine.coordinator.supervisor import is_gone
from celerybus.store import tables
from celerybus.store.processes import LEASE
from tests.faults.workload import assert_effects, emit_numbers, pass_gate
from tests.support.scenario import first_time, note, wait_at, write


def keep_the_gil(seconds):
    ctypes.PyDLL(None).sleep(int(seconds))


def stubborn(bus):
    left_behind = []
    bus.subscriber("ping", name="ping")(lambda event, ctx: write(ctx, "ping"))

    @bus.subscriber("crunch", concurrency=1)
    def crunch(event, ctx):
        note("crunch")
        keep_the_gil(LEASE + 4)
        write(ctx, "crunched")

    @bus.subscriber("hang", time_limit=1, max_retries=1)
    def hang(event, ctx):
        write(ctx, "hung")  # on SQLite it now holds the only write lock
        note("hang", child=subprocess.Popen(["sleep", "600"]).pid)
        keep_the_gil(3600)

    @bus.subscriber("hang.async", time_limit=1, max_retries=0)
    async def hang_async(event, ctx):
        async def in_a_task():
            keep_the_gil(3600)

        await asyncio.create_task(in_a_task())

    @bus.batch_subscriber("hang.batch", time_limit=1, max_retries=0)
    def hang_batch(events, ctx):
        for event in events:
            if event.data["n"] == 1:
                keep_the_gil(3600)
            write(ctx, f"batched {event.data['n']}")

    @bus.subscriber("hang.later", time_limit=8, max_retries=0)
    async def hangs_later(event, ctx):
        note("about to hang")
        await pass_gate("hang")
        keep_the_gil(3600)

    @bus.subscriber("wait")
    async def bystander(event, ctx):
        note("bystander")
        await pass_gate("go")
        await write(ctx, "bystander")

    @bus.subscriber("wait.briefly", time_limit=3, max_retries=0)
    async def brief(event, ctx):
        note("brief")
        await pass_gate("go")

    @bus.subscriber("doze", time_limit=3, max_retries=0)
    async def dozes(event, ctx):
        note("dozing")
        wait_at("go")  # without an await, so the event loop is inside this call

    @bus.subscriber("crunch.now")
    def crunches_now(event, ctx):
        note("crunching")
        keep_the_gil(9)

    @bus.app.task(name="own.crunch", shared=False)
    def own_crunch():
        keep_the_gil(6)
        note("crunched")

    @bus.subscriber("wait.sync")
    def waits(event, ctx):
        note("waiting")
        wait_at("go")

    @bus.subscriber("block")
    async def blocks(event, ctx):
        time.sleep(6)
        note("blocked")

    @bus.subscriber("leave.behind", time_limit=1)
    async def leaves_a_task_behind(event, ctx):
        async def spin():
            await pass_gate("spin")
            note("spinning")
            time.sleep(3600)

        left_behind.append(asyncio.create_task(spin()))

    @bus.subscriber("die")
    def dies(event, ctx):
        if event.data["n"] == 30 and first_time("die"):
            os._exit(3)

    @bus.subscriber("poison")
    def poison(event, ctx):
        os.kill(os.getpid(), signal.SIGKILL)

    @bus.subscriber("stop")
    def stops(event, ctx):
        if first_time("stop"):
            os.kill(os.getpid(), signal.SIGSTOP)
        write(ctx, "stopped")

    @bus.subscriber("deaf", time_limit=1, max_retries=0)
    def deaf(event, ctx):
        write(ctx, "deaf")
        while True:
            try:
                return wait_at("go")
            except BaseException:
                pass

    @bus.app.task(name="own", shared=False)
    def own():
        os._exit(3)

    def charge(ctx):
        keep_the_gil(3600)

    @bus.workflow(time_limit=1, max_retries=0)
    def pay(run):
        run.step(charge, compensate=lambda ctx, result: None)

    bus.subscriber("pay", name="pays")(lambda event, ctx: ctx.start(pay))


def endings(site, name):
    return [(each.outcome, (each.detail or "")[:17]) for each in site.attempts(name)]


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_handler_that_keeps_the_gil_past_a_lease_runs_once_and_commits(production, pool):
    site = production
    bus = site.deploy(stubborn)
    site.worker("-P", pool), site.worker("-P", pool)
    oldest = select(tables.processes.c.seen_at - tables.processes.c.started_at).where(
        tables.processes.c.role == "worker"
    )
    site.wait_until(lambda: all(age.total_seconds() > 3 for (age,) in site.rows(oldest)), what="both to be judges")
    bus.emit_many([("crunch", {})] * 2)  # the second begins before the first has let the heartbeat run
    site.settle()
    assert (site.outcomes(), len(site.notes("crunch")), site.effects()) == (["done"] * 2, 2, ["crunched"] * 2)


@pytest.mark.slow
def test_a_hang_in_c_is_killed_at_its_time_limit_though_it_holds_the_write_lock(site):
    bus = site.deploy(stubborn)
    worker = site.worker()
    bus.emit("hang", {})
    site.wait_for_notes("hang", 2)
    worker.signal(signal.SIGTERM)  # the second hang must not keep the worker from stopping
    assert worker.wait(60) == 0
    assert endings(site, "hang") == [("retrying", "TimeLimitExceeded"), ("failed", "TimeLimitExceeded")]
    assert site.effects() == []
    site.wait_until(lambda: all(is_gone(each["child"]) for each in site.notes("hang")), what="its programs to end")


@pytest.mark.slow
def test_hangs_in_a_task_a_batch_and_a_step_are_charged_to_themselves_alone(production, start_method):
    site = production
    bus = site.deploy(stubborn)
    bus.emit("wait", {})
    site.worker(concurrency=1)
    site.wait_for_notes("bystander")
    bus.emit("hang.async", {})
    site.wait_until(lambda: site.attempts("hang_async"))
    site.open("go")
    site.settle()
    emit_numbers(bus, "hang.batch", range(3))
    bus.emit("pay", {})
    site.settle(120)

    assert endings(site, "hang_async") == [("failed", "TimeLimitExceeded")]
    assert site.outcomes("bystander") == ["done"]
    assert sorted(site.outcomes("hang_batch")) == ["done", "done", "failed"]
    assert site.rows(select(tables.runs.c.status)) == [("held",)]
    assert_effects(site, ["bystander", "batched 0", "batched 2"])


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_a_worker_that_is_its_own_pool_is_ended_by_a_hang_in_c_and_the_next_records_it(site, pool):
    site.deploy(stubborn).emit("hang.async", {})
    hung = site.worker("-P", pool)
    assert hung.wait(60) == -signal.SIGKILL
    site.wait_until(lambda: not hung.family(), what="its supervisor to end")
    site.worker("-P", pool)
    site.settle()
    assert endings(site, "hang_async") == [("failed", "TimeLimitExceeded")]


@pytest.mark.slow
def test_a_handler_that_is_given_up_on_a_thread_loses_sqlites_write_lock(embedded):
    site = embedded
    bus = site.deploy(stubborn)
    bus.emit("deaf", {})
    worker = site.worker("-P", "threads")
    site.wait_until(lambda: site.attempts("deaf"), 25)
    bus.emit("ping", {})
    site.settle()
    site.open("go")
    assert worker.stop() == 0
    assert (endings(site, "deaf"), site.effects()) == ([("failed", "TimeLimitExceeded")], ["ping"])


@pytest.mark.slow
@pytest.mark.parametrize(("hog", "over"), [("block", "blocks"), ("crunch", "crunch")])
def test_an_async_call_is_not_timed_out_for_time_that_another_took_from_it(production, hog, over):
    site = production
    bus = site.deploy(stubborn)
    site.worker(concurrency=1)
    bus.emit("wait.briefly", {})
    site.wait_for_notes("brief")
    bus.emit(hog, {})
    site.wait_until(lambda: site.attempts(over))
    site.open("go")
    site.settle()
    assert site.outcomes() == ["done", "done"]


@pytest.mark.slow
def test_a_task_that_outlives_its_handler_cannot_block_the_event_loop_for_ever(production):
    site = production
    bus = site.deploy(stubborn)
    site.worker(concurrency=1)
    bus.emit("leave.behind", {})
    site.settle()
    site.open("spin")
    site.wait_for_notes("spinning")
    site.open("go")
    bus.emit("wait", {})
    site.settle()
    assert site.outcomes() == ["done", "done"]


@pytest.mark.slow
def test_a_call_that_only_waits_for_the_gil_is_not_killed(production):
    site = production
    bus = site.deploy(stubborn)
    site.worker(concurrency=1)
    bus.emit("doze", {})
    site.wait_for_notes("dozing")
    bus.emit("crunch.now", {})
    site.wait_for_notes("crunching")
    site.open("go")
    site.settle()
    assert (site.outcomes(), len(site.notes("crunching"))) == (["done", "done"], 1)


@pytest.mark.slow
def test_a_hang_in_c_is_killed_at_its_own_limit_beside_a_call_that_has_a_longer_one(production):
    site = production
    bus = site.deploy(stubborn)
    site.worker(concurrency=1)
    bus.emit("hang.later", {})
    site.wait_for_notes("about to hang")
    bus.emit("wait.sync", {})
    site.wait_for_notes("waiting")
    site.open("hang")
    site.wait_for_notes("waiting", 2)
    site.open("go")
    site.settle()
    assert (endings(site, "hangs_later"), site.outcomes("waits")) == ([("failed", "TimeLimitExceeded")], ["done"])


@pytest.mark.slow
def test_an_applications_own_task_may_keep_the_gil_beside_an_async_call(production):
    site = production
    bus = site.deploy(stubborn)
    site.worker(concurrency=1)
    bus.emit("wait.briefly", {})
    site.wait_for_notes("brief")
    bus.app.send_task("own.crunch")
    site.wait_for_notes("crunched")
    site.open("go")
    site.settle()
    assert site.outcomes() == ["done"]


def test_an_exit_in_the_midst_of_a_slice_is_charged_to_the_call_that_was_running(site):
    emit_numbers(site.deploy(stubborn), "die", range(60))
    site.worker()
    site.settle()
    assert [(each.outcome, each.subject) for each in site.attempts() if each.outcome != "done"] == [("crashed", 31)]
    assert site.outcomes().count("done") == 60


@pytest.mark.slow
def test_an_async_call_is_not_charged_for_the_crashes_of_its_neighbours(production):
    site = production
    bus = site.deploy(stubborn)
    worker = site.worker(concurrency=1)
    bus.emit("wait", {})
    site.wait_for_notes("bystander")
    bus.app.send_task("own")
    site.wait_for_notes("bystander", 2)
    emit_numbers(bus, "poison", range(2))
    site.wait_for_notes("bystander", 4)  # it is now a suspect itself, and has the process until it ends
    site.open("go")
    site.settle(120)
    assert site.outcomes("bystander") == ["done"]
    assert site.outcomes("poison").count("failed") == 2
    assert worker.running


@pytest.mark.slow
def test_a_pool_process_that_is_stopped_by_a_signal_is_not_taken_for_busy(production):
    production.deploy(stubborn).emit("stop", {})
    production.worker()
    production.settle()
    assert (production.outcomes(), production.effects()) == (["crashed", "done"], ["stopped"])
