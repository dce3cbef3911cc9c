"""A search finds what people paste, and its answer is complete or says that it is not."""

import unicodedata
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr

from celerybus import OutcomeUnknown, PermanentError
from celerybus.model import payloads
from celerybus.operations import Operations, Replay, summaries
from celerybus.store import indexing, tables, terms
from celerybus.store.operating import paging
from celerybus.store.sql import now
from tests.cli.running import CommandLine
from tests.dashboard.visitor import Visitor
from tests.operations.shop import quiet
from tests.operations.stand_ins import all_pages, change, fan, index
from tests.workflows.inline import Inline

ID = UUID("8f14e45f-ceea-467f-a0e6-1c2b3d4e5f60")
ALL_CLEARS = ("None has been created", "Every subscriber and run is done")

PASTED = [
    ({"order": {"id": 2043}}, "order.id", ["2043", "#2043", "Order #2043", '{"order": {"id": 2043}}']),
    ({"id": 1042}, "id", ["#1042", " '1042' ", "1042."]),
    ({"name": "#77001"}, "name", ["77001", "#77001"]),
    ({"order_ids": (11, 12)}, "order_ids[]", ["12"]),
    ({"lines": [{"SKU": "Mug-Red"}]}, "lines[].SKU", ["mug-red"]),
    ({"orderID": "ORD_9x"}, "orderID", ["ORD_9x", "ord_9X"]),
    ({"cart": ID}, "cart", [str(ID).upper(), ID.hex]),
    ({"buyer": "Zoë <Zoe@Example.com>"}, "buyer", ["zoe@example.com", "mailto:ZOE@example.com", "Z <zoe@example.com>"]),
    ({"größe": 1, "mobile": "+1 (555) 010-9999"}, "mobile", ["+15550109999"]),
    ({"totals": {"inv_5": 3}}, "totals", ["inv_5"]),
    ({"phone": "(415) 555-0123"}, "phone", ["4155550123", "415-555-0123"]),
    ({"order_id": Decimal(2009)}, "order_id", ["2009", "\u200e2009", "order_id=2009", '"order_id": 2009,']),
    ({"order_id": 2008.0}, "order_id", ["2008"]),
    ({"document": "2027-01-0042"}, "document", ["2027-01-0042"]),
    ({"buyer": "zoë@bücher.de"}, "buyer", [unicodedata.normalize("NFD", "zoë@bücher.de")]),
    *(({name: number}, name, [str(number)]) for number, name in enumerate(["order", "orderid", "order_num"], 3001)),
    ({"orders": [2005]}, "orders[]", ["2005"]),
    ({"order_ids": list(range(50_000, 50_250))}, "order_ids[]", ["50240"]),
    ({"big_id": 2**70}, "big_id", [str(2**70)]),
]


def workflows(bus):
    quiet(bus)
    bus.workflow(name="ship")(ship)


def ship(run, parcel: int, address: dict): ...


@pytest.mark.parametrize("indexed", [False, True])
def test_ids_and_addresses_are_found_wherever_they_are_and_however_they_are_spelt(site, indexed, monkeypatch):
    bus = site.deploy(workflows)
    ids = [bus.emit("a.two", payload) for payload, _, _ in PASTED]
    tagged = bus.emit("a.two", correlation_id="req-8f", idempotency_key="k-1", metadata={"request_id": "r9"})
    bus.emit("a.two", {"orders": 2043, "quantity": 2043, "token_id": SecretStr("hunter2"), "day": "2030-01-31"})
    bus.notify(to="Ada Lovelace <Ada@Example.com>, bob@example.com", channel="sms", template="hi", resource_id="R-1")
    run_id = bus.start(ship, 5150, {"email": "Cy@Example.com"})
    if indexed:
        index(bus)
        monkeypatch.setattr(paging, "SCAN", 1)
    change(bus, tables.notifications, provider_id="SM12ab")
    operations = Operations(bus)

    for event_id, (_, field, texts) in zip(ids, PASTED, strict=True):
        for text in texts:
            found = operations.search(text)
            assert (text, found.fields, found.gaps) == (text, {event_id: [field]}, [])
            assert [event.id for event in operations.events(reference=text).items] == [event_id]
    for text, field in [("ada@example.com", "to"), ("BOB@example.com", "to"), ("SM12ab", "provider_id")]:
        assert list(operations.search(text).fields.values()) == [[field]]
    assert len(all_pages(operations.notifications, to="ada@example.com")) == 1
    assert all_pages(operations.notifications, to="R-1") == []
    assert len(all_pages(operations.notifications, resource_id="#r-1")) == 1
    for text, field in [("req-8f", "correlation_id"), ("k-1", "idempotency_key"), ("r9", "metadata.request_id")]:
        assert operations.search(text).fields == {tagged: [field]}
    assert operations.search("#5150").fields == {run_id: ["parcel"]}
    assert operations.search("cy@example.com").fields == {run_id: ["address.email"]}
    assert operations.search("hunter2").fields == operations.search("2030-01-31").fields == {}


def test_what_is_too_far_back_to_read_and_not_yet_indexed_is_said_to_be_unsearched(site, monkeypatch):
    monkeypatch.setattr(paging, "SCAN", 3)
    monkeypatch.setattr(indexing, "BATCH", 2)
    bus = site.deploy(quiet)
    old = bus.emit("a.two", {"id": 7, "order": {"id": 8}})
    bus.emit_many([("a.two", {})] * 5)
    assert Operations(bus).search(7).fields == {old: ["id"]}
    assert "not yet indexed" in Visitor(bus).open("/search", q="8").text
    assert "not yet indexed" in CommandLine(bus)("search 8", code=4).output
    index(bus)
    assert (Operations(bus).search(8).fields, Operations(bus).search(8).gaps) == ({old: ["order.id"]}, [])
    assert site.count(tables.terms) == 1  # the top-level id was indexed by the emit


def test_large_payloads_that_are_too_many_to_read_to_their_end_are_said_to_be(site, monkeypatch):
    bus = site.deploy(quiet)
    bus.emit_many([("a.two", {"ids": list(range(start, start + 300))}) for start in (0, 1000)])
    index(bus)
    monkeypatch.setattr(paging, "SCAN", 1)
    assert "more than the 200 ids" in Operations(bus).search(299).gaps[0]


def test_a_batch_of_large_payloads_is_small(site):
    bus = site.deploy(quiet)
    bus.emit_many([("a.two", {"order": {"id": number}, "text": "x" * 150_000}) for number in range(3)])
    indexing.Indexer(bus.runtime.database).step()
    assert site.count(tables.terms) == 1


def test_an_event_that_commits_late_is_indexed_all_the_same(production):
    bus = production.deploy(quiet)
    indexer = indexing.Indexer(bus.runtime.database)
    with production.session() as slow:
        bus.emit("a.two", {"order": {"id": 1}}, session=slow)
        bus.emit("a.two", {"order": {"id": 2}})
        indexer.step()
        indexer.step()
        slow.commit()
    indexer.step()
    assert production.count(tables.terms) == 2


def test_pruning_takes_the_terms_along(site):
    bus = site.deploy(quiet)
    bus.emit("c.unwanted", {"id": "A1", "email": "ada@example.com"})
    fan(bus)
    index(bus)
    assert site.count(tables.terms) == 2
    change(bus, tables.events, created_at=now(-7200))
    Operations(bus).prune(3600)
    assert site.count(tables.terms) == site.count(tables.references) == 0


VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.uuids() | st.binary() | st.floats(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers() | st.just("id"), inner)
    ),
)


@settings(max_examples=50)
@given(VALUES)
def test_any_payload_has_terms_that_an_index_can_hold(value):
    for term, _ in terms.of_stored(payloads.encode({"id": value})):
        assert 0 < len(term.encode()) <= 800
        assert "\0" not in term


def test_a_huge_payload_has_a_bounded_number_of_terms_and_its_own_ids_are_among_them():
    found = terms.of_stored(payloads.encode({"lines": [{"id": n} for n in range(20_000)], "order": {"id": "last"}}))
    assert len(found) <= terms.MOST_TERMS
    assert ("last", "order.id") in found


def shop(bus):
    bus.channel("email")(lambda notification: None)

    @bus.subscriber("order.*")
    def handle(event, ctx):
        data = event.data
        if data.get("fails"):
            raise PermanentError("the ERP refused it")
        if data.get("mails"):
            ctx.notify(to=f"{data['id']}@example.com", channel="email", template="thanks", resource_id=data["id"])
        for number in range(data.get("lines", 0)):
            ctx.emit("order.line", {"position": number, "fails": number == data["lines"] - 1})

    @bus.workflow(key="ref", max_retries=0)
    def pay(run, ref: str):
        run.step(charge, on_unknown="hold")

    def charge(ctx):
        raise OutcomeUnknown("no answer")

    @bus.channel("sms")
    def send_sms(notification):
        raise PermanentError("no such number")

    bus.subscriber("pay.wanted", name="start_pay")(lambda event, ctx: ctx.start(pay, "ref") and None)

    @bus.subscriber("user.seen")
    def welcome(event, ctx):
        ctx.notify(to="+15550100", channel="sms", template="welcome", resource_id="ada", once=True)

    @bus.batch_subscriber("stock.low", size=10, wait=0)
    def digest(events, ctx):
        ctx.notify(to="buyer@example.com", channel="email", template="digest", idempotency_key="today")


@pytest.fixture
def inline(site):
    made = Inline(site)
    shop(made.bus)
    return made


def test_a_failure_and_a_mail_behind_many_later_events_are_found(inline):
    inline.bus.emit_many([("order.placed", {"id": 1, flag: True}) for flag in ("fails", "mails")])
    inline.bus.emit_many([("order.viewed", {"id": 1})] * 60)
    inline.drain()
    visitor = Visitor(inline.bus)
    page = visitor.open("/search", q="1")
    assert "the ERP refused it" in page.text
    assert "thanks to 1@example.com sent" in page.text
    assert "the ERP refused it" in CommandLine(inline.bus)("search 1").output
    assert "event order.placed" in visitor.open("/search", q="1", page=7).text


def test_a_long_story_is_paged_and_its_loose_ends_are_those_of_the_whole(inline, monkeypatch):
    event_id = inline.bus.emit("order.placed", {"id": 1, "lines": 70})
    inline.drain()
    pages = [inline.operations.story(event_id, page) for page in (1, 2)]
    assert [page.truncated for page in pages] == [True, False]
    assert [effect.subject.data["position"] for page in pages for effect in page.caused] == list(range(70))
    visitor, printed = Visitor(inline.bus), CommandLine(inline.bus)(f"show {event_id}").output
    for told in (visitor.open("/search", q="1").text, visitor.open(f"/show/{event_id}").text, printed):
        assert "the ERP refused it" in told
    assert f"show {event_id} --page 2" in printed
    assert any(link.endswith("?page=2") for link in visitor.open(f"/show/{event_id}").links)

    monkeypatch.setattr(summaries, "MOST_SUBJECTS", 10)
    told = visitor.open("/search", q="1").text
    assert "This is not the whole answer" in told
    assert not any(words in told for words in ALL_CLEARS)


def test_each_line_says_which_field_matched(inline):
    inline.bus.emit("order.placed", {"id": 17, "customer_id": 6042, "mails": True})
    inline.bus.emit("order.placed", {"id": 6042})
    inline.drain()
    visitor = Visitor(inline.bus)
    assert "about 17" in (told := visitor.open("/search", q="6042").text)
    assert "Found by the customer_id of order.placed" in told
    assert all(words in visitor.open("/search", q="6042", field="id").text for words in ALL_CLEARS)
    assert "Events, by customer_id" in CommandLine(inline.bus)("search 6042").output
    assert CommandLine(inline.bus).json("show 6042")["subject"]["data"] == {"id": 6042}


def test_what_a_batch_did_for_no_one_event_is_in_no_story_and_the_answer_says_so(inline):
    inline.bus.emit_many([("stock.low", {"id": number}) for number in (1, 2)])
    inline.drain()
    for number in "12":
        told = Visitor(inline.bus).open("/search", q=number).text
        assert "What a batch of digest did without naming an event" in told
        assert not any(words in told for words in (*ALL_CLEARS, "buyer@example.com"))


def test_an_answer_that_may_have_lost_parts_to_pruning_says_so(inline):
    inline.bus.emit("order.placed", {"id": 1, "fails": True})
    inline.drain()
    change(inline.bus, tables.events, created_at=now(-400 * 86_400))
    assert "may have been pruned" in inline.operations.answer(1).summary.gaps[0]


@pytest.mark.parametrize(("name", "error"), [("pay.wanted", "no answer"), ("user.seen", "no such number")])
def test_what_a_repeat_was_left_to_is_in_its_answer(inline, name, error):
    inline.bus.emit_many([(name, {"id": number}) for number in (1, 2)])
    inline.drain()
    assert len(inline.operations.runs().items) + len(inline.operations.notifications().items) == 1
    for number in "12":
        assert error in Visitor(inline.bus).open("/search", q=number).text
        assert error in CommandLine(inline.bus)(f"show {number}").output
        assert inline.operations.answer(number).summary.gaps == []


def test_a_run_whose_cause_did_nothing_else_has_a_whole_story(inline):
    inline.bus.emit("pay.wanted")
    inline.drain()
    assert inline.operations.story(inline.operations.runs().items[0].id).summary.gaps == []


def test_work_that_finishes_while_it_is_looked_at_gets_no_all_clear_without_its_mail(production, monkeypatch):
    inline, look = Inline(production), summaries._states
    shop(inline.bus)
    inline.bus.emit("order.placed", {"id": 1, "mails": True})
    monkeypatch.setattr(summaries, "_states", lambda *given: (inline.drain(), look(*given))[1])
    assert len(inline.operations.answer(1).summary.notifications) == 1


def test_the_spelling_that_was_typed_wins_over_another_case(inline):
    for spelling in ("AB-12", "ab-12"):
        inline.bus.emit("order.placed", {"id": spelling})
    assert CommandLine(inline.bus).json("show AB-12")["subject"]["data"] == {"id": "AB-12"}
    assert inline.operations.answer("AB-12").fields == {"id": 1, "id (in another case)": 1}
    assert "AB-12 as id" in Visitor(inline.bus).open("/search", q="AB-12", field="id").text


def test_a_notification_that_is_kept_for_its_once_key_is_found_by_its_recipient_only(inline):
    inline.bus.notify(
        to="Ada <Ada@Example.com>", channel="email", template="hi", resource_id="r", data={"ref": "w1"}, once=True
    )
    inline.drain()
    index(inline.bus)
    change(inline.bus, tables.notifications, created_at=now(-7200))
    change(inline.bus, tables.attempts, finished_at=now(-7200))
    inline.operations.prune(3600)
    assert [len(inline.operations.search(text).notifications) for text in ("ada@example.com", "w1")] == [1, 0]


def test_a_replay_can_name_the_field_of_its_id(inline):
    inline.bus.emit_many([("order.placed", {"id": 1}), ("order.placed", {"id": 2, "customer_id": 1})])
    inline.drain()
    counts = [
        inline.operations.count_replay(Replay(subscriber="handle", reference=1, field=field))
        for field in (None, "id", "order_id")
    ]
    assert counts == [2, 1, 0]


def test_an_event_whose_delay_is_over_is_no_longer_called_delayed(inline):
    event_id = inline.bus.emit("order.placed", delay=3600)
    assert inline.operations.story(event_id).delayed_until > inline.operations.now()
    change(inline.bus, tables.outbox, due_at=now(-1))
    assert "No worker has picked it up yet" in Visitor(inline.bus).open(f"/show/{event_id}").text
