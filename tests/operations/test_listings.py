"""Paging gives everything once, whatever the filter."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from sqlalchemy import select

from celerybus import BusError
from celerybus.operations import NotFound, Operations, Selection
from celerybus.store import tables
from celerybus.store.operating import listing, paging
from celerybus.store.sql import now
from tests.operations.shop import quiet
from tests.operations.stand_ins import all_pages, change, fan


@pytest.fixture
def bus(site, monkeypatch):
    for module in (paging, listing):
        monkeypatch.setattr(module, "SCAN", 3)
    return site.deploy(quiet)


def test_events_are_paged_by_pattern_payload_id_and_time(bus):
    names = ["a.one", "a.two", "b.one"] * 5
    ids = bus.emit_many([(name, {"order_id": number % 2}) for number, name in enumerate(names)])
    change(bus, tables.events, tables.events.c.seq <= 6, created_at=now(-7200))

    def found(**filters):
        return [ids.index(event.id) for event in all_pages(Operations(bus).events, limit=2, **filters)][::-1]

    assert found() == list(range(15))
    assert found(name="b.one") == [2, 5, 8, 11, 14]
    assert found(name="*.one", reference=1) == [3, 5, 9, 11]
    assert found(name="a.*", since=3600) == [6, 7, 9, 10, 12, 13]
    assert found(reference="0", since=datetime.now(UTC) - timedelta(hours=1)) == [6, 8, 10, 12, 14]
    assert found(name="c.*") == found(reference="%") == []


@pytest.mark.parametrize("limit", [1, 4, 100])
def test_deliveries_of_every_kind_and_state_are_each_listed_once(bus, limit):
    operations = Operations(bus)
    for number in range(10):
        bus.emit("a.one", {"id": number})
        bus.notify(to=f"+{number}", channel="sms", template="hello")
    operations.trigger("minutely")
    fan(bus)
    everything = [each.id for each in operations.deliveries(limit=100).items]
    assert len(everything) == 31
    operations.discard(Selection(ids=everything[:25]))
    change(bus, tables.attempts, tables.attempts.c.subject != 3, outcome="done")

    def found(**filters):
        return sorted(each.id for each in all_pages(operations.deliveries, limit=limit, **filters))

    assert found() == sorted(everything)
    assert found(state="waiting") == sorted(everything[25:])
    assert found(state="discarded") == sorted(each for each in everything[:25] if each.endswith("_3")) != []
    assert found(state="done") == sorted(each for each in everything[:25] if not each.endswith("_3"))
    assert len(found(handler="second", since=3600)) == 10


def test_a_filter_that_has_no_index_still_finds_an_old_notification(bus):
    for number in range(12):
        bus.notify(to="+1", channel="sms", template="hello" if number else "rare", resource_id=number)
    operations = Operations(bus)
    assert operations.notifications(to="+1", template="rare").items == []
    assert [each.resource_id for each in all_pages(operations.notifications, to="+1", template="rare")] == ["0"]
    assert len(all_pages(operations.notifications, channel="sms", status="pending", limit=5)) == 12


def test_payloads_are_shown_as_plain_json_even_when_odd_or_damaged(bus):
    operations = Operations(bus)
    event_id = bus.emit("a.two", {"price": Decimal("1.10"), "raw": b"\xff", "nan": float("nan")})
    assert operations.story(event_id).subject.data == {"price": "1.10", "raw": "_w==", "nan": "NaN"}
    change(bus, tables.events, payload='{"$secret": "hunter2')
    assert operations.events().items[0].data == "(unreadable)"


@pytest.mark.parametrize(
    "filters",
    [{"before": "1; --"}, {"before": "9" * 30}, {"limit": 0}, {"limit": 10**6}, {"since": -1}, {"since": datetime.min}],  # noqa: DTZ901
)
def test_a_bad_filter_is_refused(embedded, filters):
    operations = Operations(embedded.deploy(quiet))
    for fetch in (operations.events, operations.deliveries):
        with pytest.raises(BusError):
            fetch(**filters)


def test_a_misspelt_name_gets_a_suggestion_and_a_shared_name_a_choice(embedded):
    embedded.deploy(lambda bus: bus.job(every=5, name="first")(lambda ctx: None))
    operations = Operations(embedded.deploy(quiet))
    with pytest.raises(NotFound, match="Did you mean 'second'"):
        operations.deliveries("secnod")
    with pytest.raises(BusError, match="job:first or subscriber:first"):
        operations.pause("first")
    assert operations.pause("job:first")
    assert embedded.rows(select(tables.handlers.c.kind).where(tables.handlers.c.paused)) == [("job",)]
