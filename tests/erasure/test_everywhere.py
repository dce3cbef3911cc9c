"""After an erasure, a dump of the database has nothing of the person, and all of everybody else."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
from sqlalchemy import Boolean, Float, Integer, delete, event, insert

from celerybus import Attachment, BusError, PermanentError, RunFailed
from celerybus.erasure.request import _Separate
from celerybus.operations import Replay, Selection
from celerybus.store import tables
from celerybus.store.erasing import columns, reading
from celerybus.store.indexing import Indexer
from celerybus.store.sql import Moment, now
from tests.cli.running import CommandLine
from tests.dashboard.visitor import Visitor
from tests.erasure.dumps import places
from tests.erasure.impersonal import IMPERSONAL

ADA = {"customer_id": "c_7", "email": "Ada@Example.com", "name": "Lovelace", "street": "Marylebone"}
OTHERS = [
    {"customer_id": "c_70", "email": "mary.ada@example.com.au", "name": "Babbage", "street": "Dorset"},
    {"customer_id": "abc_7", "email": "bob@example.org", "name": "Somerville", "street": "Chelsea"},
]
HERS = ("lovelace", "marylebone", r"(?<!ab)c_7(?!0)", r"(?<!mary\.)ada(@|%40)example")


def test_every_text_column_is_accounted_for():
    accounted = defaultdict(set)
    for kind, names in columns.CONTENTS.items():
        accounted[tables.SUBJECTS[kind].name].update(names)
    for remarks in columns.REMARKS:
        accounted[remarks.table.name].update(remarks.replacements)
    whole = [("bus_steps", columns.OF_STEPS), ("bus_schedules", columns.OF_SCHEDULES)]
    for table, names in [*whole, *columns.COPIES.items(), *IMPERSONAL.items()]:
        accounted[table].update(names)

    def is_text(column):
        return not isinstance(column.type, Integer | Float | Boolean | Moment)

    stored = {(table.name, each.name) for table in tables.metadata.tables.values() for each in table.c if is_text(each)}
    assert stored == {(table, name) for table, names in accounted.items() for name in names}, (
        "List this column in store/erasing/columns.py if it can hold a person's data, and else in impersonal.py."
    )


def shop(bus, sent):
    def send(notification):
        sent.append(notification.template)
        if notification.template == "bounces":
            raise PermanentError(f"550 <{notification.to}> is unknown")
        return f"msg for {notification.data.get('name')}"

    bus.add_channel("email", send)

    def label(ctx, street):
        return {"line": f"1 {street}"}

    def refuse(ctx, name):
        raise PermanentError(f"{name} has no credit")

    @bus.workflow(key="street", once=True)
    def ship(run, street, note="none"):
        parcel = run.wait_for("parcel.packed", match={"street": street})
        return [run.step(label, street), run.map(label, [street, street]), parcel.data]

    @bus.workflow(key="customer_id", once=True)
    def lend(run, customer_id, name):
        run.step(refuse, name)

    @bus.workflow(once=True)
    def greet(run, email):
        return email

    @bus.subscriber("order.placed")
    def fulfil(event, ctx):
        who = event.data
        if ctx.attempt == 1:
            raise ValueError(f"No such street: {who['street']}")
        mail = {"to": f"{who['name']} <{who['email']}>", "channel": "email", "data": {"name": who["name"]}}
        ctx.notify(**mail, template="welcome", once=True, resource_id=who["customer_id"])
        ctx.notify(**mail, template="bounces", attachments=[Attachment("bill.txt", who["street"].encode())])
        ctx.notify(to="seller@example.net", channel="email", template="sold", data={"street": who["street"]})
        ctx.start(ship, who["street"])
        ctx.emit("label.wanted", {"street": who["street"]})

    @bus.subscriber("label.wanted", key="street")
    def pack(event, ctx):
        ctx.emit("parcel.packed", {"street": event.data["street"], "id": f"p-{event.data['street']}"})

    @bus.job(every=3600)
    def report(ctx):
        return {"best": "c_7"}

    return SimpleNamespace(ship=ship, lend=lend, greet=greet)


def order(bus, who):
    key = f"order:{who['customer_id']}"
    return bus.emit("order.placed", who, metadata={"by": who["name"]}, idempotency_key=key, correlation_id=who["name"])


@pytest.fixture
def busy(inline, monkeypatch):
    monkeypatch.setattr(reading, "PAGE", 3)
    monkeypatch.setattr(reading, "BATCH", 2)
    if inline.site.is_sqlite:  # some builds overwrite what they delete, and most do not
        engine = inline.bus.runtime.database.engine
        engine.dispose()
        event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA secure_delete = OFF"))
    bus, sent = inline.bus, []
    flows = shop(bus, sent)
    inline.deploy()
    ids = {}
    for who in (*OTHERS, ADA):
        link = f"https://shop.test/leave/{who['email'].lower().replace('@', '%40')}/"
        ids = {
            "order": order(bus, who),
            "loan": bus.start(flows.lend, who["customer_id"], who["name"]),
            "greeting": bus.start(flows.greet, who["email"]),
        }
        bus.notify(to="x@example.net", channel="email", template="news", headers={"List-Unsubscribe": f"<{link}>"})
        bus.notify(to="x@example.net", channel="email", template="copy", cc=[f"{who['name']} <{who['email']}>"])
    inline.run_job("report")
    indexer = Indexer(bus.runtime.database)
    while indexer.step() < 5:
        pass
    return SimpleNamespace(**ids, bus=bus, flows=flows, sent=sent, site=inline.site)


@pytest.mark.slow
def test_nothing_of_the_person_is_left_and_all_goes_on_holding(busy, inline):
    bus, site, operations = busy.bus, busy.site, inline.operations
    operations.requests.keep(operations.count_retry(Selection(everything=True)))
    operations.requests.once("a click", lambda: "Cancelled the run for c_7.")
    with site.engine.begin() as connection:
        troubles = json.dumps([{"what": "sending", "error": "<ada@example.com>", "seconds": 1}])
        process = {"id": 1, "role": "beat", "host": "h", "pid": 1, "started_at": now(), "seen_at": now()}
        connection.execute(insert(tables.processes).values(**process, troubles=troubles))
        connection.execute(insert(tables.terms).values(term="s:c_7", subject=10**6, kind="subscriber"))
        connection.execute(insert(tables.references).values(reference="c_7", event_seq=10**6))
    before, theirs = places(site, *HERS), [places(site, who["street"].lower(), who["name"].lower()) for who in OTHERS]
    assert len(before) > 20

    found = bus.erase("c_7", "ada@example.com", end_unfinished=True, dry_run=True)
    assert places(site, *HERS) == before
    assert [(each.kind, each.name, each.state) for each in found.unfinished] == [("notification", "bounces", "failed")]

    report = bus.erase("c_7", "ada@example.com", end_unfinished=True)
    assert places(site, *HERS) == set()
    assert (report.events, report.notifications, report.runs) == (found.events, found.notifications + 1, found.runs)
    assert (report.events, report.notifications, report.runs) == (3, 5, 5)
    assert (report.ended, report.unfinished, report.is_purged) == (found.unfinished, [], True)
    assert site.count(tables.references, tables.references.c.reference == "c_7") == 0
    assert site.count(tables.erasure_marks) == 0
    for who, had in zip(OTHERS, theirs, strict=True):
        has = places(site, who["street"].lower(), who["name"].lower())
        assert has - {"shop.db"} == had - {"bus_requests.content", "shop.db", "shop.db-wal"}
        assert bus.erase(who["customer_id"], who["email"], dry_run=True).by_name == found.by_name
    again = bus.erase("c_7", "ada@example.com")
    assert (again.by_name, again.traces, again.unfinished) == ({}, 0, [])

    # Keys hold, and nothing runs on what is left.
    busy.sent.clear()
    runs = site.count(tables.runs)
    assert order(bus, ADA) == busy.order
    with site.session() as session:
        assert bus.emit("order.placed", ADA, idempotency_key="order:c_7", session=session) == busy.order
    assert bus.start(busy.flows.lend, "c_7", "Lovelace") == busy.loan
    assert bus.start(busy.flows.greet, ADA["email"]) == busy.greeting
    bus.notify(to="ada@example.com", channel="email", template="welcome", once=True, resource_id="c_7")
    assert operations.replay(Replay(subscriber="fulfil")) == len(OTHERS)
    inline.drain()
    assert (busy.sent, site.count(tables.runs)) == ([], runs)
    with pytest.raises(BusError, match="erased, so it cannot be replayed"):
        operations.replay(Replay(subscriber="fulfil", ids=[busy.order]))
    with pytest.raises(BusError, match="erased, so it cannot be retried"):
        operations.retry(Selection(ids=[found.unfinished[0].id]))
    with pytest.raises(BusError, match="its result has been erased"):
        bus.result(busy.flows.greet, busy.greeting)
    with pytest.raises(RunFailed, match="erased"):
        bus.result(busy.flows.lend, busy.loan)

    # They still list and show, and are pruned as usual.
    command, visitor = CommandLine(bus), Visitor(bus)
    for listing in ("events", "notifications", "runs"):
        assert "(erased)" in command(f"{listing} --json").stdout
        command(listing)
        assert visitor.open(f"/{listing}").status == 200
    for table in tables.SUBJECTS.values():
        for row in site.rows(table.select().order_by(table.c.seq.desc()).limit(4)):
            command(f"show {row.id}")
            assert visitor.open(f"/show/{row.id}").status == 200
    assert "(erased)" in command(f"show {busy.order}").stdout
    assert len(bus.notifications(to="(erased)")) == 5
    inline.prune()
    assert bus.start(busy.flows.lend, "c_7", "Lovelace") == busy.loan
    assert site.count(tables.events) == 0


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_an_erasure_that_is_cut_short_at_any_point_is_finished_by_the_next_with_no_index(busy, monkeypatch):
    with busy.site.engine.begin() as connection:
        connection.execute(delete(tables.terms))
        connection.execute(delete(tables.references))
    write, left = _Separate.write, [0]

    def dying(self, work):
        left[0] -= 1
        if left[0] < 0:
            raise KeyboardInterrupt
        return write(self, work)

    monkeypatch.setattr(_Separate, "write", dying)
    for allowed in range(0, 200, 3):
        left[0] = allowed
        try:
            busy.bus.erase("c_7", "ada@example.com", end_unfinished=True)
        except KeyboardInterrupt:
            continue
        break
    assert allowed > 9
    assert places(busy.site, *HERS) == set()


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_what_pruning_keeps_for_a_once_key_is_erased_too(busy, inline):
    inline.operations.discard(Selection(everything=True))
    inline.prune()
    assert {"notification_log.recipient", "bus_runs.key"} <= places(busy.site, *HERS)
    busy.bus.erase("c_7", "ada@example.com")
    # The run that is kept for her street no longer has anything that ties it to her.
    assert places(busy.site, *HERS) <= {"bus_runs.key", "bus_terms.term", "shop.db"}
    assert places(busy.site, *set(HERS) - {"marylebone"}) == set()
    assert busy.bus.start(busy.flows.lend, "c_7", "Lovelace") == busy.loan


def test_what_is_erased_before_it_is_indexed_stops_neither_the_index_nor_a_search(inline):
    bus, command = inline.bus, CommandLine(inline.bus)
    shop(bus, [])
    inline.deploy()
    for who in (ADA, OTHERS[1]):
        order(bus, who)
    inline.drain()
    bus.erase("c_7", end_unfinished=True)
    assert "order.placed" in command("search bob@example.org").stdout
    indexer = Indexer(bus.runtime.database)
    while indexer.step() < 5:
        pass
    assert "order.placed" in command("search bob@example.org").stdout
    command("search ada@example.com", code=4)
    assert places(inline.site, *HERS) == set()


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_a_number_is_the_persons_only_in_its_field(inline):
    bus = inline.bus

    @bus.subscriber("*")
    def pass_on(event, ctx):
        if "street" in event.metadata:
            ctx.emit(f"copy.{event.name}", event.metadata)

    inline.deploy()
    for name, data, street in [
        ("customer.created", {"id": 7}, "Marylebone"),
        ("order.placed", {"id": 1, "customer": {"id": 7}}, "Marylebone"),
        ("digest.due", {"customer_ids": [7, 8]}, "Dorset"),
        ("order.paid", {"id": 7, "customer_id": 70, "total": 7}, "Dorset"),
    ]:
        bus.emit(name, data, metadata={"street": street})
    inline.drain()
    erased = bus.erase("customer_id=7").by_name
    assert set(erased) == {
        "customer.created",
        "copy.customer.created",
        "order.placed",
        "copy.order.placed",
        "digest.due",
    }
    assert places(inline.site, "marylebone") == set()


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_a_window_of_once_per_holds_until_it_ends(inline):
    bus, sent = inline.bus, []
    shop(bus, sent)
    inline.deploy()

    def remind():
        bus.notify(to="ada@example.com", channel="email", template="reminder", once_per=3600)
        inline.drain()
        return len(sent)

    remind()
    assert bus.erase("ada@example.com").notifications == 1
    inline.prune()
    assert remind() == 1
    assert places(inline.site, *HERS) <= {"shop.db", "shop.db-wal"}
    inline.advance(3600)
    assert remind() == 2
