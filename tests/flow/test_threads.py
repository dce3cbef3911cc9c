"""`threads=`: a `def` handler's calls run side by side, and every promise holds."""

import os
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar
from itertools import pairwise

import pytest
from celery import Celery
from sqlalchemy import create_engine, select, text
from sqlalchemy.orm import sessionmaker

from celerybus import Bus, BusError, Priority, database_url
from celerybus.store import tables
from tests.support.scenario import first_time, note, wait_at, write

THREADS = 12

tenant = ContextVar("tenant", default=None)


def threaded(bus):
    @bus.subscriber("call.made", threads=THREADS)
    def call(event, ctx):
        note("began", thread=threading.get_ident(), tenant=tenant.get())
        tenant.set("left behind")
        wait_at("calls")

    @bus.subscriber("ping.sent")
    def ping(event, ctx):
        note("ping")

    @bus.subscriber("row.held", threads=20)
    def hold_a_connection(event, ctx):
        note("wants")
        ctx.session.execute(select(1))
        note("holds")
        wait_at("connections")

    @bus.subscriber("row.added", threads=8)
    def add(event, ctx):
        write(ctx, event.data["n"])
        if event.data["n"] % 10 == 3 and ctx.attempt == 1:
            raise ConnectionError
        if event.data["n"] == 70 and first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    @bus.subscriber("stock.moved", threads=8, key="id")
    def move(event, ctx):
        began = time.time()
        time.sleep(0.002)
        note("moved", key=event.data["id"], n=event.data["n"], began=began)

    @bus.subscriber("erp.called", threads=8, concurrency=3)
    def erp(event, ctx):
        began = time.time()
        time.sleep(0.01)
        note("erp", began=began)

    @bus.subscriber("queue.joined", threads=2)
    def queued(event, ctx):
        note("queued", n=event.data["n"])
        wait_at(f"queue {event.data['n']}" if event.data["n"] in (0, 1) else "queue")

    @bus.subscriber("loop.entered", threads=2, time_limit=0.3, max_retries=0)
    def spin(event, ctx):
        wait_at("never")

    @bus.subscriber("api.hung", threads=2, time_limit=0.3, max_retries=0)
    def hang(event, ctx):
        note("hang")
        time.sleep(event.data["seconds"])
        write(ctx, "late")

    @bus.subscriber("line.hung", threads=2, key="id", time_limit=0.3, max_retries=0)
    def hang_in_line(event, ctx):
        note("in line")
        time.sleep(event.data["seconds"])

    def deaf(ctx):
        with suppress(BaseException):
            time.sleep(2.5)
        write(ctx, "deaf")

    strict = {"threads": 2, "time_limit": 0.3, "max_retries": 0}
    bus.subscriber("ears.shut", name="deaf_keyed", key="id", **strict)(lambda event, ctx: deaf(ctx))
    bus.subscriber("ears.shut", name="deaf_limited", concurrency=2, **strict)(lambda event, ctx: deaf(ctx))
    bus.deaf_run = bus.workflow(name="deaf_run", concurrency=2, **strict)(lambda run: run.step(deaf))

    @bus.subscriber("rate.used", threads=8, rate_limit="4/500ms")
    def rated(event, ctx):
        note("rated")

    @bus.batch_subscriber("item.sold", size=5, threads=3)
    def batched(events, ctx):
        note("batch", size=len(events))
        wait_at("batches")


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.deploy(threaded)
    shared_site.worker(concurrency=1)
    return shared_site


def test_calls_run_together_up_to_the_bound_start_clean_and_hold_no_process(site):
    site.bus.emit_many([("call.made", {})] * (3 * THREADS))
    site.wait_for_notes("began", THREADS)
    site.bus.emit("ping.sent", priority=Priority.LOWEST)
    site.wait_for_notes("ping")
    assert len(site.notes("began")) == THREADS

    site.open("calls")
    site.settle()
    assert site.outcomes("call") == ["done"] * (3 * THREADS)
    assert len({each["thread"] for each in site.notes("began")}) == THREADS
    assert {each["tenant"] for each in site.notes("began")} == {None}


def test_calls_that_hang_with_connections_take_only_their_share(site):
    site.bus.emit_many([("row.held", {})] * 20)
    site.wait_for_notes("wants", 20)
    share = 1 if site.is_sqlite else 8
    site.wait_for_notes("holds", share)
    site.bus.emit_many([("row.added", {"n": n}) for n in range(20)])
    site.wait_until(lambda: len(site.effects()) == 20)
    assert len(site.notes("holds")) == share

    site.open("connections")
    site.settle()
    assert site.outcomes("hold_a_connection") == ["done"] * 20


def test_writes_happen_once_through_failures_and_a_kill(site):
    site.bus.emit_many([("row.added", {"n": n}) for n in range(20, 150)])
    site.settle()
    assert sorted(n for n in map(int, site.effects()) if n >= 20) == list(range(20, 150))
    assert (site.folder / "kill.once").exists()


def test_a_keys_calls_keep_their_order_and_do_not_overlap(site):
    site.bus.emit_many([("stock.moved", {"id": index % 6, "n": index // 6}) for index in range(60)])
    site.settle()
    for key in range(6):
        line = [each for each in site.notes("moved") if each["key"] == key]
        assert [each["n"] for each in line] == list(range(10))
        assert all(earlier["at"] <= later["began"] for earlier, later in pairwise(line))


def test_a_concurrency_limit_counts_each_call(site):
    site.bus.emit_many([("erp.called", {})] * 40)
    site.settle()
    calls = site.notes("erp")
    assert len(calls) == 40
    assert max(sum(other["began"] <= each["began"] < other["at"] for other in calls) for each in calls) in (2, 3)


def test_the_next_free_thread_takes_the_most_urgent_delivery(site):
    site.bus.emit_many([("queue.joined", {"n": n}) for n in range(6)], priority=Priority.LOW)
    site.wait_for_notes("queued", 2)
    site.bus.emit("queue.joined", {"n": 99}, priority=Priority.CRITICAL)
    site.wait_until(lambda: len(site.deliveries("queued")) == 7)
    site.open("queue 0")
    assert site.wait_for_notes("queued", 3)[2]["n"] == 99

    site.open("queue 1")
    site.open("queue")
    site.settle()


def test_batches_run_side_by_side(site):
    site.bus.emit_many([("item.sold", {})] * 25)
    assert [each["size"] for each in site.wait_for_notes("batch", 3)] == [5, 5, 5]
    site.open("batches")
    site.settle()
    assert site.outcomes("batched") == ["done"] * 25


def test_a_call_is_stopped_at_its_time_limit(site):
    site.bus.emit("loop.entered")
    site.settle()
    (failed,) = site.deliveries("spin")
    assert failed.error.startswith("TimeLimitExceeded")


def test_calls_that_block_past_their_limit_are_given_up_commit_nothing_and_cost_no_process(site):
    site.bus.emit_many([("api.hung", {"seconds": 3})] * 3)
    site.settle()
    assert [each.error.partition(":")[0] for each in site.deliveries("hang")] == ["TimeLimitExceeded"] * 3
    site.wait_until(
        lambda: "outcome=superseded" in site.processes[0].log or time.time() > site.notes("hang")[-1]["at"] + 4
    )

    assert "late" not in site.effects()
    assert site.outcomes("hang") == ["failed"] * 3
    assert len({each["pid"] for each in site.notes("hang")}) == 1


def test_a_blocked_call_keeps_its_key_until_it_returns(site):
    site.bus.emit_many([("line.hung", {"id": 1, "seconds": seconds}) for seconds in (2, 0)])
    site.settle()
    first, second = site.notes("in line")
    assert second["at"] - first["at"] >= 2
    assert site.outcomes("hang_in_line") == ["failed", "done"]


def test_a_call_that_keeps_its_key_or_limit_commits_nothing_after_swallowing_its_time_limit(site):
    site.bus.emit("ears.shut", {"id": 1})
    site.bus.start(site.bus.deaf_run)
    site.settle()

    assert "deaf" not in site.effects()
    assert site.outcomes("deaf_keyed") == site.outcomes("deaf_limited") == ["failed"]
    assert site.outcomes("deaf_run") == ["undone"]


def test_a_rate_limit_holds(site):
    site.bus.emit_many([("rate.used", {})] * 12)
    site.settle()
    starts = sorted(each["at"] for each in site.notes("rated"))
    assert len(starts) == 12
    assert starts[-1] - starts[0] > 0.7  # three windows' worth, less the time from a claim to its start


@pytest.mark.slow
def test_a_call_that_never_stops_ends_its_process_once_nothing_else_runs_there(production):
    site, bus = production, production.deploy(threaded)
    worker = site.worker(concurrency=1)
    bus.emit("call.made")
    bus.emit("api.hung", {"seconds": 1000})
    bus.emit("line.hung", {"id": 1, "seconds": 1000})
    (hung,) = site.wait_for_notes("hang")
    site.wait_until(lambda: time.time() > hung["at"] + 12)
    bus.emit("ping.sent")
    assert site.wait_for_notes("ping")[0]["pid"] == hung["pid"]

    site.open("calls")
    site.wait_until(lambda: hung["pid"] not in worker.children())
    site.settle()
    assert len(site.notes("began")) == len(site.notes("in line")) == 1
    assert Counter(site.outcomes()) == {"done": 2, "failed": 2}


@pytest.mark.slow
def test_where_no_process_can_be_replaced_blocked_calls_take_up_to_twice_the_threads(production):
    site, bus = production, production.deploy(threaded)
    site.worker("-P", "threads")
    bus.emit_many([("api.hung", {"seconds": 6})] * 5)
    starts = sorted(each["at"] for each in site.wait_for_notes("hang", 5))
    assert starts[4] - starts[0] >= 6
    site.settle()
    assert site.effects() == []


@pytest.mark.slow
def test_a_stop_finishes_the_calls_under_way_and_gives_back_the_rest(production, start_method):
    site, bus = production, production.deploy(threaded)
    worker = site.worker(concurrency=1)
    bus.emit_many([("call.made", {})] * (THREADS + 5))
    site.wait_for_notes("began", THREADS)
    with site.engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")) < 15
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Warm shutdown")
    site.open("calls")
    site.wait_until(lambda: not worker.family())

    assert site.outcomes() == ["done"] * THREADS
    assert [each.claim for each in site.deliveries()] == [None] * 5


def plain(bus):
    @bus.subscriber("call.made")
    def call(event, ctx):
        note("began")
        wait_at("calls")


def test_bus_threads_is_the_default_and_every_process_joins_in(production):
    site, bus = production, production.deploy(plain, bus_threads=5)
    site.worker(concurrency=3)
    bus.emit_many([("call.made", {})] * 40)
    assert sorted(Counter(each["pid"] for each in site.wait_for_notes("began", 15)).values()) == [5, 5, 5]
    site.open("calls")
    site.settle()


@pytest.mark.parametrize("threads", [0, -1, 1001, 2.5, True, "many"])
def test_a_number_of_threads_that_makes_no_sense_is_refused(threads):
    with pytest.raises(BusError, match="threads must be a whole number from 1 to 1000"):
        Bus(Celery(set_as_current=False)).subscriber("a.b", name="one", threads=threads)(lambda event, ctx: None)


def test_threads_on_an_async_handler_are_refused():
    async def handler(event, ctx): ...

    with pytest.raises(BusError, match="is `async def`, so its calls run side by side without threads="):
        Bus(Celery(set_as_current=False)).subscriber("a.b", threads=4)(handler)


def waits_or_computes(bus):
    bus.subscriber("work.came", name="waits")(lambda event, ctx: time.sleep(0.1))
    bus.subscriber("work.came", name="has_threads", threads=2)(lambda event, ctx: time.sleep(0.1))
    bus.subscriber("more.came", name="computes")(lambda event, ctx: sum(range(20_000)))


@pytest.mark.slow
def test_workers_record_which_handlers_mostly_wait(production):
    site, bus = production, production.deploy(waits_or_computes)
    bus.emit_many([("work.came", {})] * 15 + [("more.came", {})] * 10_000)
    site.worker(concurrency=1)

    def shares():
        return dict(site.rows(select(tables.handlers.c.name, tables.handlers.c.waiting)))

    site.wait_until(lambda: None not in (shares()["waits"], shares()["computes"]))
    assert shares()["waits"] > 0.8 > shares()["computes"]
    assert shares()["has_threads"] is None


def slow_writers(bus):
    @bus.subscriber("row.added", threads=12, time_limit=2, max_retries=0)
    def add(event, ctx):
        write(ctx, "row")
        time.sleep(0.25)


slow_writers.session_factory = lambda url: sessionmaker(
    create_engine(database_url(url), pool_size=5 if "sqlite" in url else 1, max_overflow=0)
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["embedded", "production"])
def test_the_wait_for_a_small_pool_or_for_sqlites_lock_is_not_part_of_the_time_limit(request, kind):
    site = request.getfixturevalue(kind)
    site.deploy(slow_writers).emit_many([("row.added", {})] * 12)
    site.worker(concurrency=1)
    site.settle()
    assert site.outcomes() == ["done"] * 12


def beside_urgent_work(bus):
    @bus.subscriber("call.made", threads=2)
    def call(event, ctx):
        note("began")
        wait_at("calls")
        time.sleep(0.01)

    @bus.subscriber("order.paid")
    def urgent(event, ctx):
        note("urgent")
        wait_at("urgent")


def test_threads_that_wait_go_on_while_urgent_work_fills_the_pool(production):
    site, bus = production, production.deploy(beside_urgent_work)
    site.worker(concurrency=1)
    bus.emit_many([("call.made", {})] * 30, priority=Priority.LOW)
    site.wait_for_notes("began", 2)
    bus.emit("order.paid", priority=Priority.CRITICAL)
    site.wait_for_notes("urgent")
    site.open("calls")
    site.wait_until(lambda: site.outcomes() == ["done"] * 30)
