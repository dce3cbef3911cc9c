"""Successes that are kept many to a row are found, replayed and pruned like any other attempt."""

from types import SimpleNamespace

import pytest

from celerybus.model.outcomes import Outcome
from celerybus.operations import Operations, Replay, Selection
from celerybus.store import pruning, settling, tables
from celerybus.store.sql import now
from tests.operations.stand_ins import all_pages, change, fan

EVENTS = 390  # three blocks, and too few in a fourth for a pack
LEFT_OUT = {1, 13, 128, 300}
DONE = [seq for seq in range(1, EVENTS + 1) if seq not in LEFT_OUT]


def one_subscriber(bus):
    bus.subscriber("a.one", name="first")(lambda event, ctx: None)


@pytest.fixture
def ids(site):
    """Each event's id by its seq. All but a few have succeeded, each in as many milliseconds as its seq."""
    bus = site.deploy(one_subscriber)
    emitted = bus.emit_many([("a.one", {})] * EVENTS)
    fan(bus)
    change(bus, tables.deliveries, tables.deliveries.c.subject.in_(DONE), claim=7)
    with bus.runtime.database.transaction() as connection:
        ended = [
            SimpleNamespace(subject=seq, duration=seq / 1000, outcome=Outcome.DONE, number=1, key=None) for seq in DONE
        ]
        claim = settling.Claim(tables.Kind.SUBSCRIBER, 1, 7)
        settling.settle(connection, claim, ended, in_one_span=True)
    assert (site.count(tables.packs), site.count(tables.attempts)) == (3, 7)
    return dict(enumerate(emitted, 1))


@pytest.mark.parametrize("limit", [7, 200])
def test_each_is_listed_once_and_in_order(site, ids, limit):
    def listed(**filters):
        return [each.subject_id for each in all_pages(Operations(site.bus).deliveries, limit=limit, **filters)][::-1]

    assert listed(state="done") == [ids[seq] for seq in DONE]
    assert listed() == list(ids.values())
    assert listed(state="skipped") == []


def test_each_keeps_its_own_duration(site, ids):
    for seq in (2, 127, 129, 390):
        [delivery] = Operations(site.bus).story(ids[seq]).deliveries
        [attempt] = delivery.history
        assert (delivery.state, attempt.number, attempt.outcome) == ("done", 1, "done")
        assert attempt.duration == pytest.approx(seq / 1000, abs=2e-6)
    assert Operations(site.bus).story(ids[13]).deliveries[0].history == []


def test_a_replay_of_what_was_missed_passes_them_over(site, ids):
    operations = Operations(site.bus)
    operations.discard(Selection(ids=[ids[seq] for seq in LEFT_OUT]))

    assert operations.replay(Replay(subscriber="first", missed=True)) == len(LEFT_OUT)
    assert {row.subject for row in site.deliveries()} == LEFT_OUT


def test_pruning_waits_for_their_age_and_keeps_those_of_events_that_stay(site, ids, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 100)
    operations = Operations(site.bus)
    change(site.bus, tables.events, tables.events.c.seq <= 200, created_at=now(-7200))
    assert operations.prune(3600)["event"] == 0

    change(site.bus, tables.packs, finished_at=now(-7200))
    assert operations.prune(3600)["event"] == 197
    assert sorted(attempt.subject for attempt in site.attempts()) == [seq for seq in DONE if seq > 200]
    assert operations.story(ids[201]).deliveries[0].history[0].duration == pytest.approx(0.201, abs=2e-6)
