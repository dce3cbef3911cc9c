"""Health fails when work does not move, names the cause, and passes while limits and backlogs do their job."""

import json
import time
from types import SimpleNamespace

import pytest
from sqlalchemy import insert

from celerybus import Priority
from celerybus.engine import troubles
from celerybus.operations import Operations, Selection, status
from celerybus.store import statistics, tables
from celerybus.store.sql import now
from celerybus.store.statistics import Series
from tests.operations.stand_ins import appear, change, fan

d, p = tables.deliveries.c, tables.processes.c


def limits(bus):
    bus.subscriber("plain", name="plain")(lambda event, ctx: None)
    bus.subscriber("other", name="other")(lambda event, ctx: None)
    bus.subscriber("urgent", name="urgent", priority=Priority.CRITICAL)(lambda event, ctx: None)
    bus.subscriber("hourly", name="hourly", rate_limit="100/h")(lambda event, ctx: None)
    bus.batch_subscriber("gathered", name="gathered", size=100, wait=3600)(lambda events, ctx: None)


class Lab:
    """A worker that has been up for an hour, with two pool processes."""

    def __init__(self, site):
        self.bus = site.deploy(limits)
        self.ids = {handler.name: handler.id for handler in self.bus.runtime.handlers}
        appear(self.bus, "worker")
        [(self.worker,)] = site.rows(tables.processes.select().with_only_columns(p.id))
        for number in (1, 2):
            child = {"id": number, "role": "child", "host": "host", "pid": number, "parent_id": self.worker}
            self.add(tables.processes, **child, started_at=now(), seen_at=now())
        change(self.bus, tables.processes, started_at=now(-3600))

    def add(self, table, **values):
        with self.bus.runtime.database.unhurried() as connection:
            connection.execute(insert(table).values(values))

    def due(self, name, ago=60, number=2):
        self.bus.emit_many([(name, {})] * number)
        fan(self.bus)
        change(self.bus, tables.deliveries, d.handler_id == self.ids[name], due_at=now(-ago))

    def running(self, name, process):
        self.bus.emit(name)
        fan(self.bus)
        last = Operations(self.bus).deliveries(name).items[0].id.rpartition("_")[2]
        change(self.bus, tables.deliveries, d.subject == int(last), claim=1, process_id=process)

    def attempted(self, name, ago=0, outcome="done", level=Priority.DEFAULT):
        with self.bus.runtime.database.unhurried() as connection:
            statistics.add(connection, {Series(self.ids[name], int(level), outcome, 0): (1, 0, 0)})
        change(self.bus, tables.statistics, tables.statistics.c.handler_id == self.ids[name], last_at=now(-ago))

    def called(self, name, calls, ago):
        window = json.dumps([[time.time() - ago, calls]])
        change(self.bus, tables.handlers, tables.handlers.c.name == name, recent_calls=window)

    def errors(self, **options):
        change(self.bus, tables.processes, p.role != "child", seen_at=now())
        change(self.bus, tables.handlers, seen_at=now())
        found = Operations(self.bus).status(**options)
        errors = {each.code: each.message for each in found.problems if each.severity == "error"}
        assert found.healthy == (not errors)
        return errors


@pytest.fixture
def lab(site, monkeypatch):
    monkeypatch.setattr(status, "SECOND_LOOKS", [0])
    return Lab(site)


def test_due_work_that_idle_workers_do_not_start_is_a_stall_whose_wake_up_tells_the_cause(lab):
    lab.due("plain", ago=30)
    assert lab.errors() == {}
    lab.due("plain")
    lab.attempted("other")
    assert "do not start the subscriber plain: 4 deliveries due" in lab.errors()["stalled"]
    lab.add(tables.wake_ups, handler_id=lab.ids["plain"], level=100, token=1, sent_at=now(-1))
    assert "not registered" in lab.errors()["stalled"]
    change(lab.bus, tables.wake_ups, sent_at=now(-60))
    assert "no worker consumes the queue events.default" in lab.errors()["stalled"]


@pytest.mark.parametrize(
    "excuse",
    [
        pytest.param(lambda lab: lab.attempted("plain", ago=5), id="moving"),
        pytest.param(lambda lab: lab.running("plain", 1), id="at its concurrency limit"),
        pytest.param(lambda lab: Operations(lab.bus).pause("plain"), id="paused"),
        pytest.param(lambda lab: change(lab.bus, tables.deliveries, state="blocked", key="k"), id="behind its key"),
        pytest.param(lambda lab: [lab.running("other", process) for process in (1, 2)], id="the pool is full"),
        pytest.param(lambda lab: change(lab.bus, tables.processes, started_at=now(-5)), id="the worker is new"),
        pytest.param(
            lambda lab: (lab.due("urgent"), lab.running("urgent", 1), lab.attempted("urgent", level=Priority.CRITICAL)),
            id="behind more urgent work",
        ),
    ],
)
def test_work_that_waits_for_a_reason_is_no_stall(lab, excuse):
    lab.due("plain", ago=200)
    assert lab.errors().keys() == {"stalled"}
    excuse(lab)
    assert lab.errors() == {}


def test_a_rate_limit_excuses_only_while_it_is_used_up(lab):
    lab.due("hourly")
    assert "hourly" in lab.errors()["stalled"]
    lab.due("hourly", ago=7200)
    lab.called("hourly", 100, ago=3000)
    assert lab.errors() == {}
    for calls, ago in ((99, 3000), (100, 3700)):
        lab.called("hourly", calls, ago)
        assert "hourly" in lab.errors()["stalled"]


def test_a_batch_may_gather_only_until_it_is_full_or_its_wait_is_over(lab):
    lab.due("gathered", ago=3000)
    assert lab.errors() == {}
    lab.due("gathered", ago=3700)
    assert "gathered" in lab.errors()["stalled"]
    lab.due("gathered", ago=60, number=100)
    assert "gathered" in lab.errors()["stalled"]


def test_a_long_wait_behind_urgent_work_is_an_error_only_once_that_stands_still(lab):
    lab.due("plain", ago=3600)
    lab.due("urgent")
    for process in (1, 2):
        lab.running("urgent", process)
    lab.attempted("urgent", level=Priority.CRITICAL)
    assert lab.errors() == {}
    lab.attempted("urgent", ago=600, level=Priority.CRITICAL)
    assert lab.errors().keys() == {"slow"}


def test_old_work_that_has_just_been_resumed_is_given_a_moment(lab, monkeypatch):
    lab.due("plain", ago=3600)
    monkeypatch.setattr(status.time, "sleep", lambda _: lab.attempted("plain"))
    assert lab.errors() == {}


def test_a_bulk_emit_that_is_being_fanned_out_is_no_stall(lab, monkeypatch):
    lab.bus.emit_many([("plain", {})] * 3)
    change(lab.bus, tables.events, created_at=now(-600))

    def take_one(_):
        with lab.bus.runtime.database.unhurried() as connection:
            connection.execute(tables.outbox.delete().where(tables.outbox.c.event_seq == 1))

    monkeypatch.setattr(status.time, "sleep", take_one)
    assert lab.errors() == {}


def test_a_long_backlog_that_moves_is_an_error_only_past_a_wait_that_was_asked_for(lab):
    lab.due("plain", ago=3600)
    lab.attempted("plain")
    assert lab.errors() == {}
    assert "behind, but moving" in lab.errors(max_wait=300)["slow"]


def test_events_that_no_worker_fans_out_are_a_stall_unless_they_move_on_a_second_look(lab, monkeypatch):
    lab.bus.emit("plain")
    change(lab.bus, tables.events, created_at=now(-86_400))  # as after a long delay
    assert "give no new events to subscribers: 1 event due" in lab.errors()["stalled"]
    monkeypatch.setattr(status.time, "sleep", lambda _: fan(lab.bus))
    assert lab.errors() == {}


@pytest.mark.parametrize(
    ("what", "code", "told"),
    [
        ("broker", "broker", "The broker has been out of reach for 30 s, in the pool process 2 on host: boom"),
        ("claims of subscriber plain", "claims", "the subscriber plain has failed for 30 s"),
        ("time limit of subscriber plain", "time-limit", "the subscriber plain is 30 s past its time limit"),
        ("pruning", "background", "The pruning has kept failing for 30 s"),
    ],
)
def test_what_keeps_failing_in_a_live_process_is_named(lab, what, code, told):
    for seconds, expected in ((3, set()), (30, {code})):
        change(
            lab.bus,
            tables.processes,
            p.id == 2,
            troubles=json.dumps([{"what": what, "error": "boom", "seconds": seconds}]),
        )
        assert lab.errors().keys() == expected
    assert told in lab.errors()[code]


def test_one_failure_does_not_grow_into_an_alarm(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(troubles, "time", clock)
    monkeypatch.setattr(troubles, "_current", {})
    troubles.note("pruning", "boom")
    clock.monotonic = lambda: 125.0
    assert json.loads(troubles.dump())[0]["seconds"] == 0
    troubles.note("pruning", "boom")
    assert json.loads(troubles.dump())[0]["seconds"] == 25


def test_a_claim_needs_a_live_owner_or_one_whose_worker_lives(lab):
    lab.running("plain", 1)
    change(lab.bus, tables.processes, p.id == 1, seen_at=now(-60))
    assert lab.errors() == {}
    change(lab.bus, tables.processes, p.id == 1, parent_id=99)
    assert "1 delivery claimed by no live process" in lab.errors()["no-owner"]
    lab.running("plain", 77)
    assert "2 deliveries" in lab.errors()["no-owner"]


def test_a_delivery_that_is_interrupted_again_and_again_is_named_until_it_ends(lab):
    lab.due("plain", ago=0)
    lab.attempted("plain", outcome="interrupted")
    change(lab.bus, tables.deliveries, error="the connection was ended")
    for number in range(3):
        assert lab.errors() == {}
        attempt = {"handler_id": lab.ids["plain"], "subject": 2, "number": 1, "duration": 0, "finished_at": now(number)}
        lab.add(tables.attempts, **attempt, outcome="interrupted", detail="the connection was ended")
    assert f"(dlv_{lab.ids['plain']}_2): the connection was ended" in lab.errors()["interrupted"]
    Operations(lab.bus).discard(Selection(handler="plain", states=["waiting"]))
    assert lab.errors() == {}


def test_a_beat_that_does_not_tick_a_job_is_named_until_the_job_has_had_its_last_run(site, lab):
    site.deploy(lambda bus: bus.job(every=60, name="minutely", max_runs=2)(lambda ctx: None))
    appear(lab.bus, "beat")
    assert lab.errors() == {}
    change(lab.bus, tables.processes, started_at=now(-3600))
    assert lab.errors() == {}  # the deploy that brought the job may not have reached the beat yet
    change(lab.bus, tables.handlers, timetable_at=now(-60))
    assert "no ticks of the job minutely" in lab.errors()["no-tick"]
    change(lab.bus, tables.handlers, last_tick=now(-30))
    assert lab.errors() == {}
    change(lab.bus, tables.handlers, last_tick=now(-300))
    assert lab.errors().keys() == {"no-tick"}
    change(lab.bus, tables.handlers, ticks=2)
    assert lab.errors() == {}
    assert Operations(lab.bus).jobs()[0].next_tick is None


def test_a_tick_that_a_job_skipped_while_no_beat_was_up_is_not_owed(site, lab):
    site.deploy(lambda bus: bus.job("0 0 1 1 *", name="yearly", catch_up="none")(lambda ctx: None))
    appear(lab.bus, "beat")
    change(lab.bus, tables.processes, p.role == "beat", started_at=now(-50))
    change(lab.bus, tables.handlers, last_tick=now(-400 * 86_400))
    assert lab.errors() == {}
