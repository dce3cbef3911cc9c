"""Bulk changes touch what they counted, and nothing else."""

import pytest

from celerybus import BusError, Priority
from celerybus.operations import NotFound, Operations, Replay, Selection
from celerybus.store import tables
from celerybus.store.operating import mending, replaying, requests
from celerybus.store.sql import now
from tests.operations.shop import quiet
from tests.operations.stand_ins import appear, change, fail_all, fan


@pytest.fixture
def bus(site, monkeypatch):
    for module in (mending, replaying):
        monkeypatch.setattr(module, "BATCH", 2)
    return site.deploy(quiet)


def test_errors_that_differ_only_in_ids_are_one_group_which_is_retried_alone(site, bus):
    operations = Operations(bus)
    errors = [f"KeyError: order ord_{n} of u{n}@example.com" for n in range(5)] + ["Http: got 503", "Http: got 404"]
    for error in errors:
        bus.emit("a.two")
        fail_all(bus, error)
    groups = operations.failures()
    assert [group.failed for group in groups] == [5, 1, 1]

    steps = []
    assert operations.count_retry(Selection(group=groups[0].id)).by_handler == {"first": 5}
    assert operations.retry(Selection(group=groups[0].id), steps.append) == 5
    assert steps == [2, 2, 1]
    assert sorted((row.state, row.failures) for row in site.deliveries()) == [("failed", 3)] * 2 + [("ready", 0)] * 5


STATES = {
    "failed": {"state": "failed", "failures": 3, "error": "Boom", "due_at": now(-60)},
    "retrying": {"state": "scheduled", "failures": 1, "error": "Boom", "due_at": now(600)},
    "scheduled": {"state": "scheduled", "failures": 0, "due_at": now(600)},
    "blocked": {"state": "blocked"},
    "waiting": {"state": "ready"},
}


@pytest.mark.parametrize(
    ("verb", "state"), [("retry", "failed"), ("retry", "retrying"), *(("discard", s) for s in STATES)]
)
def test_what_reaches_a_state_after_the_count_is_left_alone(site, bus, verb, state):
    operations, subject = Operations(bus), tables.deliveries.c.subject
    bus.emit_many([("a.two", {})] * 7)
    fan(bus)
    change(bus, tables.deliveries, **STATES["blocked" if state == "waiting" else "waiting"])
    change(bus, tables.deliveries, subject.in_([2, 4, 6]), **STATES[state])
    count = getattr(operations, f"count_{verb}")(Selection(handler="first", states=[state]))
    bus.emit("a.two")
    fan(bus)
    change(bus, tables.deliveries, subject.not_in([2, 4, 6]), **STATES[state])
    assert getattr(operations, verb)(count) == count.deliveries == 3
    assert sorted(each.id for each in operations.deliveries(state=state).items) == [
        f"dlv_1_{n}" for n in (1, 3, 5, 7, 8)
    ]


def test_what_was_retried_and_has_failed_again_is_not_what_was_counted(site, bus):
    operations = Operations(bus)
    again, _ = bus.emit_many([("a.two", {"id": 1}), ("a.two", {"id": 2})])
    fail_all(bus)
    count = operations.count_discard(Selection(everything=True))
    assert (count.examples, count.by_error) == (["a.two (id 1)", "a.two (id 2)"], {"Boom": 2})
    operations.retry(Selection(ids=[again]))
    change(bus, tables.deliveries, tables.deliveries.c.state == "ready", state="failed", due_at=now(1))
    assert operations.discard(count) == 1
    assert [row.subject for row in site.deliveries()] == [1]


def test_a_replay_takes_only_what_it_counted_and_only_once(site, bus):
    operations = Operations(bus)
    ids = bus.emit_many([("a.two", {})] * 4)
    fan(bus)
    operations.discard(Selection(ids=ids[:3]))
    count = operations.plan_replay(Replay(subscriber="first"))
    operations.discard(Selection(ids=ids[3:]))
    assert operations.replay(count) == count.events == 3
    operations.discard(Selection(ids=ids))
    assert operations.replay(count) == 0


def test_retiring_discards_only_what_it_counted(site, bus):
    operations = Operations(bus)
    bus.emit("a.two")
    fan(bus)
    count = operations.count_retire("first")
    bus.emit("a.two")
    fan(bus)
    assert operations.retire("first", counted=count) == 1
    assert [row.subject for row in site.deliveries()] == [2]


def test_an_empty_pattern_does_not_replay_everything(bus):
    with pytest.raises(BusError):
        Operations(bus).replay(Replay(subscriber="first", name=""))


def test_an_empty_selection_or_an_unknown_id_changes_nothing(site, bus):
    event_id = bus.emit("a.two")
    fail_all(bus)
    with pytest.raises(BusError, match="Say which"):
        Operations(bus).discard(Selection(ids=[]))
    with pytest.raises(NotFound):
        Operations(bus).discard(Selection(ids=[event_id, "evt_unknown"]))
    assert len(site.deliveries()) == 1


def test_discarding_the_head_of_a_keys_line_lets_the_next_go(site, bus):
    head, _ = bus.emit_many([("b.one", {"id": 1})] * 2)
    fan(bus)
    change(bus, tables.deliveries, tables.deliveries.c.subject == 2, state="blocked")
    assert Operations(bus).discard(Selection(ids=[head])) == 1
    assert [(row.subject, row.state) for row in site.deliveries()] == [(2, "ready")]


def test_a_new_subscriber_gets_past_events_with_their_keys_but_not_those_still_in_the_outbox(site, bus):
    bus.emit_many([("c.one", {"id": number}) for number in range(5)] + [("d.one", {"id": 9})])
    fan(bus)
    bus.emit("c.one", {"id": 5})

    def newer(bus):
        bus.subscriber("c.*", name="third", key="id", priority=Priority.HIGH)(lambda event, ctx: None)

    operations = Operations(site.deploy(newer, migrate=False))
    assert operations.count_replay(Replay(subscriber="third")) == 5
    assert site.count(tables.handlers, tables.handlers.c.name == "third") == 0
    assert operations.replay(Replay(subscriber="third")) == 5
    assert operations.replay(Replay(subscriber="third")) == 0
    fan(bus)
    assert sorted((row.key, row.priority) for row in site.deliveries()) == [(str(n), 50) for n in range(6)]


def test_a_replay_is_narrowed_by_id_name_time_and_what_was_missed(site, bus):
    operations = Operations(bus)
    ids = bus.emit_many([("a.two", {"id": 1}), ("a.two", {"id": 2}), ("a.three", {"id": 2})])
    fan(bus)
    operations.discard(Selection(ids=ids))
    change(bus, tables.attempts, tables.attempts.c.subject > 1, outcome="done")
    change(bus, tables.events, tables.events.c.seq == 1, created_at=now(-7200))
    filters = [{}, {"ids": ids[:1]}, {"name": "a.three"}, {"reference": 2}, {"since": 60}, {"until": 60}]
    assert [operations.count_replay(Replay(subscriber="first", **each)) for each in filters] == [3, 1, 1, 2, 2, 1]
    assert operations.replay(Replay(subscriber="first", missed=True, priority=Priority.LOW)) == 1
    assert [(row.subject, row.priority) for row in site.deliveries()] == [(1, 500)]


def test_pruning_deletes_old_finished_events_and_keeps_failed_ones(bus):
    operations = Operations(bus)
    failed, _, recent = bus.emit_many([("a.two", {}), ("c.unwanted", {}), ("c.unwanted", {})])
    fail_all(bus)
    change(bus, tables.events, tables.events.c.seq < 3, created_at=now(-7200))
    assert (operations.count_prune()["event"], operations.count_prune(3600)["event"]) == (0, 2)
    assert operations.prune(3600)["event"] == 1
    assert [event.id for event in operations.events().items] == [recent, failed]


def test_a_subscriber_is_retired_only_once_no_worker_has_it(site, bus):
    operations = Operations(bus)
    bus.emit("a.two")
    fan(bus)
    appear(bus, "worker")
    with pytest.raises(BusError, match="would record it again"):
        operations.retire("first")
    for table in (tables.handlers, tables.subscriptions):
        change(bus, table, seen_at=now(-60))
    assert operations.count_retire("first").deliveries == operations.retire("first") == 1
    operations.retire("second", "a.one")
    operations.retire("minutely")

    bus.emit("a.one", {"id": 1})
    fan(bus)
    assert site.deliveries() == []
    assert [(each.name, each.patterns) for each in operations.status().handlers] == [("second", ["b.one"]), ("sms", [])]


def test_a_change_that_takes_longer_than_a_double_click_is_still_made_once(bus):
    with bus.runtime.database.unhurried() as connection:
        assert requests.add(connection, "slow", kept_for=2)
        connection.execute(tables.requests.update().values(created_at=now(-5)))
        assert not requests.add(connection, "slow", kept_for=2)
        requests.fill(connection, "slow", "done")
        assert not requests.add(connection, "slow", kept_for=2)
