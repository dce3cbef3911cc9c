"""Branches, waits, cancels and `bus.run` with real workers."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sqlalchemy import create_engine, select
from sqlalchemy.orm import sessionmaker

from celerybus import PermanentError, RunFailed, database_url
from celerybus.store import tables
from harness import Process, free_port
from harness.waiting import LOOPBACK, is_listening
from tests.support.scenario import first_time, note, wait_at, write


class Declined(PermanentError):
    pass


def marketplace(bus):
    def meet(ctx, name: str) -> str:
        note(f"at {name}")
        wait_at("both")
        return name

    def pack(ctx, item: int) -> int:
        if item == -1:
            raise Declined("no stock")
        write(ctx, f"packed {item}")
        return item

    def unpack(ctx, item):
        write(ctx, f"unpacked {item}")

    @bus.workflow
    def side_by_side(run) -> list[str]:
        return run.map(meet, ["a", "b"])

    @bus.workflow(threads=4, max_retries=0)
    def pack_all(run, items: list[int], concurrency: int | None = None) -> int:
        return sum(run.map(pack, items, concurrency=concurrency, compensate=unpack))

    @bus.workflow(threads=4, key="number", cancel_on={"a.withdrawn": "id"}, max_retries=0)
    def waiter(run, number: int) -> list[int]:
        return [run.wait_for("a.came", match={"id": number}).data["n"] for _ in range(2)]

    @bus.workflow(deadline=0.5)
    def late(run):
        run.wait_for("never.comes")

    def hang_once(ctx):
        if first_time("hang"):
            note("hanging")
            time.sleep(60)

    @bus.workflow
    def check_out(run) -> str:
        run.step(pack, 1)
        run.step(hang_once)
        return "paid"

    bus.flows = {each.__name__: each for each in (side_by_side, pack_all, waiter, late, check_out)}


def at_repeatable_read(bus):
    marketplace(bus)


at_repeatable_read.session_factory = lambda url: sessionmaker(
    create_engine(database_url(url), **({} if url.startswith("sqlite") else {"isolation_level": "REPEATABLE READ"}))
)


@pytest.fixture(scope="module")
def running(shared_site):
    shared_site.deploy(at_repeatable_read)
    shared_site.worker()
    return shared_site


def outcome(site, name, *args):
    flow = site.bus.flows[name]
    return site.bus.result(flow, site.bus.start(flow, *args), timeout=90)


def test_branches_run_side_by_side_in_several_processes(running):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(outcome, running, "side_by_side")
        pids = {running.wait_for_notes(f"at {name}")[0]["pid"] for name in "ab"}
        running.open("both")
        assert (result.result(), len(pids)) == (["a", "b"], 2)


@pytest.mark.parametrize("concurrency", [None, 5])
def test_branches_that_end_together_wake_their_parent_and_are_undone_together(running, concurrency):
    assert outcome(running, "pack_all", list(range(40)), concurrency) == 780
    before = len(running.effects())
    with pytest.raises(RunFailed) as raised:
        outcome(running, "pack_all", [*range(20), -1, *range(20, 40)], concurrency)
    assert repr(raised.value.__cause__) == "Declined('no stock')"
    effects = running.effects()[before:]
    packed = [each for each in effects if each.startswith("packed")]
    assert sorted(effects) == sorted(packed + [f"un{each}" for each in packed])


def test_no_event_is_missed_at_whatever_moment_it_comes(running):
    bus, waiter = running.bus, running.bus.flows["waiter"]

    def play(number):
        run_id = bus.start(waiter, number)
        for n in (1, 2):
            time.sleep(number % 20 / 1000)
            bus.emit("a.withdrawn" if (number % 5, n) == (0, 2) else "a.came", {"id": number, "n": n})
        try:
            return bus.result(waiter, run_id, timeout=90)
        except RunFailed as failed:
            return failed.cancelled

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(play, range(60))) == [True, *[[1, 2]] * 4] * 12


def test_a_worker_sees_to_a_deadline(running):
    with pytest.raises(RunFailed, match="deadline"):
        outcome(running, "late")


@pytest.mark.slow
def test_workers_take_over_from_a_caller_that_is_killed(site):
    bus = site.deploy(marketplace)
    program = "from tests.support.app import app; bus = app.celerybus; bus.run(bus.flows['check_out'])"
    env = {name: value for name, value in site.env.items() if value is not None}
    with subprocess.Popen([sys.executable, "-c", program], env=env) as caller:
        try:
            site.wait_for_notes("hanging")
        finally:
            caller.kill()
    site.worker()
    run_id = site.rows(select(tables.runs.c.id))[0].id
    assert (bus.result(bus.flows["check_out"], run_id, timeout=90), site.effects()) == ("paid", ["packed 1"])


SERVERS = {
    "gunicorn": "--preload --workers=2 --threads=4 --no-control-socket --bind={host}:{port} tests.workflows.web:wsgi",
    "uvicorn": "--host={host} --port={port} --lifespan=off tests.workflows.web:asgi",
}


@pytest.mark.slow
@pytest.mark.parametrize("server", SERVERS)
def test_requests_run_workflows_with_no_worker(site, server):
    site.deploy(marketplace)
    port = free_port()
    flags = SERVERS[server].format(host=LOOPBACK, port=port).split()
    web = site.keep(Process([sys.executable, "-m", server, *flags], site.folder, site.env).start())
    web.wait_until(lambda: is_listening(port), 60)
    with (
        httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(6) as clients,
    ):
        answers = list(clients.map(lambda n: client.get(f"/{n}").raise_for_status().text, range(1, 25)))
    web.stop()
    assert (answers, len(site.effects())) == ([str(2 * n) for n in range(1, 25)], 2 * 25)
    assert ("Traceback" in web.log, site.deliveries()) == (False, [])
