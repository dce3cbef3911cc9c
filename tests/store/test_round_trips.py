"""What each path costs across a network: its round trips to PostgreSQL, and how many of them wait for the disk."""

import threading
from contextlib import contextmanager

import pytest

from celerybus.engine.coordinator.fan_out import FanOut
from celerybus.engine.executor.sync_runner import run_one_by_one
from celerybus.model.priorities import Priority
from celerybus.store.backends.postgresql.driver import Driver
from celerybus.store.cursors import START
from celerybus.testing.worker import SilentSender, Worker, due_lanes
from tests.support.scenario import note, write

flows = {}


def paths(bus):
    bus.subscriber("quiet.one", name="quiet")(lambda event, ctx: None)
    bus.subscriber("writing.one", name="writing")(lambda event, ctx: write(ctx, "row"))
    bus.subscriber("keyed.one", name="keyed", key="id")(lambda event, ctx: None)
    bus.add_channel("pager", lambda notification: None)

    def step(ctx):
        write(ctx, "row")

    flows["one_step"] = bus.workflow(name="one_step")(lambda run: run.step(step))


@pytest.fixture
def counting(monkeypatch):
    """Yields [round trips, commits that wait for the disk]."""
    counts, send, skips_disk = [0, 0], Driver._send, {}

    def counted(driver, commands):
        if threading.current_thread() is not threading.main_thread():  # such as a heartbeat that another test began
            return send(driver, commands)
        sent = b" ".join(command.sql for command in commands)
        skips_disk[driver] = skips_disk.get(driver) or b"synchronous_commit" in sent
        if sent:  # and not a ping
            counts[0] += 1
        if b"COMMIT" in sent.split() or (driver.autocommit and sent):
            counts[1] += not skips_disk.pop(driver)
        return send(driver, commands)

    monkeypatch.setattr(Driver, "_send", counted)
    monkeypatch.setattr("celerybus.store.backends.postgresql.driver.TRUSTED_FOR", 1e9)

    @contextmanager
    def count():
        counts[:] = 0, 0
        yield counts

    return count


def test_an_emit_and_its_fan_out(production, counting):
    bus = production.deploy(paths)
    runtime = bus.runtime
    fan_out = FanOut(runtime.database, SilentSender(runtime), runtime.preemption)
    for _ in range(2):  # the first finds the tables, and the second connects
        bus.emit("quiet.one")

    with counting() as emit:
        bus.emit("quiet.one")
        assert emit == [1, 1]
    with counting() as fanning:
        fan_out._fan_out(START, Priority.LOWEST, 10)
        assert fanning == [2, 0]


@pytest.mark.parametrize(
    ("name", "add", "claim", "rest"),
    [
        ("quiet", lambda bus: bus.emit("quiet.one"), [2, 0], [1, 1]),
        ("writing", lambda bus: bus.emit("writing.one"), [2, 0], [2, 1]),
        ("keyed", lambda bus: bus.emit("keyed.one", {"id": 1}), [4, 1], [1, 1]),
        ("pager", lambda bus: bus.notify(to="ann", channel="pager", template="hello"), [2, 0], [2, 2]),
        ("one_step", lambda bus: bus.start(flows["one_step"]), [2, 0], [3, 2]),
    ],
)
def test_a_claim_and_then_the_call_with_its_mark(production, counting, name, add, claim, rest):
    bus = production.deploy(paths)
    runtime = bus.runtime
    runtime._wake_up_sender = sender = SilentSender(runtime)
    worker, handler = Worker(runtime, sender), next(each for each in runtime.handlers if each.name == name)
    add(bus)
    worker.drain()  # the first use of a connection asks a few things once
    add(bus)
    (lane,) = due_lanes(runtime.database, [handler.id])

    with counting() as counts:
        claimed = worker._claimer(handler).claim(lane.level, 0.0, size=1)
        assert counts == claim
    with counting() as counts:
        run_one_by_one(claimed, worker._recorder)
        worker._recorder.close(claimed)
        assert counts == rest
    assert production.outcomes(name) == ["done", "done"]


def times(bus):
    bus.subscriber("a.one", name="one")(lambda event, ctx: note("offset", of=event.emitted_at.utcoffset().seconds))
    bus.add_channel("pager", lambda notification: note("offset", of=notification.created_at.utcoffset().seconds))


def test_times_that_arrive_with_a_commit_are_in_utc_whatever_the_servers_zone(production, monkeypatch):
    monkeypatch.setenv("PGTZ", "Asia/Kolkata")
    bus = production.deploy(times)
    bus.emit("a.one")
    bus.notify(to="ann", channel="pager", template="hello")
    Worker(bus.runtime, SilentSender(bus.runtime)).drain()
    assert [each["of"] for each in production.notes("offset")] == [0, 0]
