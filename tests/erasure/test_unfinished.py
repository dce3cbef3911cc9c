"""Work that still needs a person's data keeps it, and is ended only if that is asked for."""

import asyncio
import logging
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from celerybus import BusError, PermanentError, RetryLater, RunFailed
from celerybus.store import tables
from celerybus.testing import TestBus
from tests.cli.running import CommandLine
from tests.erasure.dumps import places
from tests.support.scenario import make_bus, note, wait_at, write
from tests.workflows.inline import record

ADA = {"customer_id": "c_7", "street": "Marylebone"}
HERS = ("c_7", "marylebone")
on_sqlite = pytest.mark.parametrize("site", ["embedded"], indirect=True)


def states(work):
    return sorted((each.name, each.state) for each in work)


def test_each_kind_of_unfinished_work_is_listed_and_kept_until_it_is_ended(inline):
    bus, site = inline.bus, inline.site

    @bus.subscriber("parcel.moved", key="depot")
    def track(event, ctx):
        if "street" in event.data:
            raise PermanentError if event.data["depot"] == 2 else RetryLater(3600)
        write(ctx, "tracked another's")

    def give_back(ctx, *_):
        write(ctx, "undone")
        ctx.emit("refund.wanted", ADA)

    @bus.subscriber("refund.wanted")
    def refund(event, ctx):
        write(ctx, "refunded")

    @bus.workflow
    def lend(run, customer_id):
        run.step(record, "lent", compensate=give_back)
        run.sleep(3600)

    @bus.workflow
    def remind(run, customer_id):
        run.sleep(3600)

    inline.deploy()
    for data in ({**ADA, "depot": 1}, {"depot": 1}, {**ADA, "depot": 2}):
        bus.emit("parcel.moved", data)
    loan, _ = bus.start(lend, "c_7"), bus.start(remind, "c_7")
    bus.emit("cart.left", ADA, delay=3600)
    bus.schedule("digest:c_7", "digest.due", every=3600)
    bus.schedule("digest:c_8", "digest.due", every=3600)
    inline.drain(waiting=False)
    bus.emit("cart.filled", ADA)

    report = bus.erase("c_7")
    assert (report.by_name, report.ended) == ({}, [])
    assert states(report.unfinished) == [
        *[("cart.filled", "not fanned out"), ("cart.left", "delayed"), ("digest.due", "scheduled")],
        *[("lend", "running"), ("parcel.moved", "failed"), ("parcel.moved", "scheduled"), ("remind", "running")],
    ]
    assert site.effects() == ["lent"]

    report = bus.erase("c_7", end_unfinished=True)
    assert (states(report.unfinished), len(report.ended)) == ([("lend", "compensating")], 6)
    inline.drain()
    assert sorted(site.effects()) == ["lent", "refunded", "tracked another's", "undone"]
    assert bus.erase("c_7").by_name == {"lend": 1, "refund.wanted": 1}
    assert places(site, *HERS) == set()
    assert site.rows(select(tables.schedules.c.name)) == [("digest:c_8",)]
    with pytest.raises(RunFailed, match="to erase its data") as failed:
        bus.result(lend, loan)
    assert failed.value.cancelled


@on_sqlite
def test_what_came_of_an_erased_event_is_found_again_by_its_own_person_only(inline):
    bus = inline.bus

    @bus.subscriber("order.placed")
    def pass_on(event, ctx):
        ctx.emit("label.wanted", {"street": event.data["street"]}, delay=60)

    @bus.subscriber("label.wanted")
    def print_label(event, ctx):
        ctx.emit("label.printed", event.data)

    inline.deploy()
    bus.emit("order.placed", ADA)
    inline.drain(waiting=False)
    report = bus.erase("c_7")
    assert (report.by_name, states(report.unfinished)) == ({"order.placed": 1}, [("label.wanted", "delayed")])
    assert not report.unfinished[0].is_mentioned
    assert "what came of their data" in CommandLine(bus)("erase c_7 --dry-run").stdout
    assert places(inline.site, "c_7") == set()
    assert bus.erase("c_8", end_unfinished=True).ended == []
    inline.drain()
    assert bus.erase("c_7").by_name == {"label.wanted": 1, "label.printed": 1}
    assert places(inline.site, *HERS) == set()


@on_sqlite
def test_an_event_is_kept_for_the_run_that_has_yet_to_wait_for_it(inline):
    bus = inline.bus

    @bus.workflow(key="order_id")
    def ship(run, order_id):
        run.sleep(60)
        return run.wait_for("address.given", match={"order_id": order_id}).data["street"]

    inline.deploy()
    run_id = bus.start(ship, "o_1")
    bus.emit("address.given", {**ADA, "order_id": "o_1"})
    bus.emit("address.given", {**ADA, "order_id": "o_2"})
    inline.drain(waiting=False)
    report = bus.erase("c_7")
    assert (report.events, [(each.state, each.handler) for each in report.unfinished]) == (1, [("awaited", "ship")])
    inline.drain()
    assert bus.result(ship, run_id) == "Marylebone"
    assert bus.erase("c_7").by_name == {"address.given": 1, "ship": 1}
    assert places(inline.site, *HERS) == set()


@pytest.mark.parametrize("is_waiting", [False, True])
def test_an_event_is_kept_for_a_run_without_a_key_too(inline, is_waiting):
    bus = inline.bus

    @bus.workflow
    def ship(run, parcel):
        run.sleep(0 if is_waiting else 60)
        return run.wait_for("address.given", match={"order_id": parcel.get("order_id", "O_1")}).data["street"]

    inline.deploy()
    run_id = bus.start(ship, {} if is_waiting else {"order_id": "O_1"})
    inline.drain(waiting=False)
    inline.operations.pause("ship")
    bus.emit_many([("address.given", {**ADA, "order_id": each}) for each in ("O_1", "O_2")])
    inline.drain(waiting=False)
    report = bus.erase("c_7")
    assert (report.events, states(report.unfinished)) == (1, [("address.given", "awaited")])
    inline.operations.resume("ship")
    inline.drain()
    assert bus.result(ship, run_id) == "Marylebone"


@on_sqlite
def test_work_for_many_people_loses_only_the_part_of_the_one(inline):
    bus, streets = inline.bus, {"c_7": "Marylebone", "c_8": "Dorset"}

    def address(ctx, customer_id):
        ctx.emit("letter.posted", {"street": streets[customer_id]})
        return streets[customer_id]

    @bus.workflow
    def post_all(run, customer_ids):
        return run.map(address, customer_ids)

    @bus.workflow
    def post_each(run):
        return [run.spawn(address, each).result() for each in streets]

    @bus.subscriber("customer.joined")
    def reward(event, ctx):
        ctx.emit("reward.given", {"customer_id": "c_8"})

    @bus.subscriber("digest.due")
    def digest(event, ctx):
        ctx.emit("digest.made", {"street": "Dorset"})

    @bus.batch_subscriber("cart.left")
    def nudge(events, ctx):
        raise PermanentError("c_7 lives in Marylebone")

    inline.deploy()
    bus.start(post_all, list(streets))
    bus.start(post_each)
    bus.emit("customer.joined", ADA)
    bus.emit("digest.due", {"customers": [{"id": each} for each in streets]})
    bus.emit("cart.left", {"customer_id": "c_8"})
    inline.drain()
    report = bus.erase("c_7", end_unfinished=True)
    assert report.by_name == {"post_all": 2, "post_each": 2, "letter.posted": 2, "customer.joined": 1, "digest.due": 1}
    assert places(inline.site, *HERS) == set()
    assert [(each.name, each.state, each.error) for each in inline.site.deliveries()] == [
        ("nudge", "failed", "(erased)")
    ]


def test_it_joins_a_session_or_a_handler_which_may_erase_its_own_event(inline):
    bus, site, reports = inline.bus, inline.site, []

    @bus.subscriber("customer.left")
    async def forget(event, ctx):
        reports.append(await bus.aerase(event.data["customer_id"], end_unfinished=True))

    @bus.subscriber("customer.banned", priority=10)
    def forget_too(event, ctx):
        reports.append(bus.erase(event.data["customer_id"], end_unfinished=True))

    @bus.subscriber("customer.banned", priority=50)
    def tell_the_erp(event, ctx):
        write(ctx, "told")

    inline.deploy()
    bus.emit("order.placed", ADA)
    inline.drain()
    with site.session() as session:
        write(SimpleNamespace(session=session), "rolled back")
        assert bus.erase("c_7", session=session).events == 1
        with pytest.raises(BusError, match="cannot wait"):
            bus.erase("c_7", session=session, wait=1)
    assert asyncio.run(bus.aerase("c_7", dry_run=True)).events == 1

    bus.emit("customer.left", ADA)
    inline.drain()
    assert (reports[0].by_name, reports[0].unfinished) == ({"order.placed": 1, "customer.left": 1}, [])
    assert {each for each in places(site, *HERS) if not each.startswith("shop.db")} == set()

    inline.operations.pause("tell_the_erp")
    bus.emit("customer.banned", ADA)
    inline.drain()
    assert [each.handler for each in reports[1].unfinished] == ["tell_the_erp"]
    inline.operations.resume("tell_the_erp")
    inline.drain()
    assert site.effects() == ["told"]


def test_it_works_in_a_testbus():
    bus = make_bus(lambda bus: bus.subscriber("order.placed", name="noop")(lambda event, ctx: None), {})
    with TestBus(bus) as testbus:
        bus.emit_many([("order.placed", ADA), ("order.placed", {"customer_id": "c_8"})])
        testbus.drain()
        assert bus.erase("c_7").events == 1
        assert [event.data for event in testbus.emitted()] == [{"customer_id": "c_8"}]
        assert testbus.redeliver() == []


@on_sqlite
def test_the_command_says_what_it_found_and_asks(inline, caplog):
    caplog.set_level(logging.DEBUG, "celerybus")
    command, site = CommandLine(inline.bus), inline.site
    inline.bus.emit("order.placed", ADA)
    inline.bus.emit("cart.left", ADA, delay=3600)
    inline.drain(waiting=False)

    asked = command("erase c_7", typed="n\n", code=1).stdout
    assert "This will erase 1 event" in asked
    assert "cart.left" in asked
    assert "--yes" in command("erase c_7 --json", code=1).stderr  # with no terminal
    assert command.json("erase c_7 --dry-run")["by_name"] == {"order.placed": 1}
    assert "Erased 1 event." in command("erase c_7", typed="y\n", code=1).stdout
    answer = command.json("erase c_7 --end-unfinished --yes")
    assert (answer["events"], answer["ended"][0]["state"], answer["unfinished"]) == (1, "delayed", [])
    assert "Nothing holds" in command("erase c_7").stdout
    assert "customer_id=42" in command("erase 7 --yes", code=2).stderr
    assert places(site, *HERS) == set()
    assert "c_7" not in caplog.text


def slow_shop(bus):
    @bus.subscriber("order.placed")
    def pack(event, ctx):
        note("began")
        wait_at("packing")
        ctx.emit("parcel.packed", {"street": event.data["street"]})


def test_a_running_delivery_is_left_to_finish_and_what_it_emits_is_erased_too(production):
    site = production
    bus = site.deploy(slow_shop)
    site.worker(concurrency=1)
    bus.emit("order.placed", ADA)
    site.wait_for_notes("began")
    assert states(bus.erase("c_7", end_unfinished=True).unfinished) == [("order.placed", "running")]
    site.open("packing")
    report = bus.erase("c_7", wait=60)
    assert (report.by_name, report.unfinished) == ({"order.placed": 1, "parcel.packed": 1}, [])
    assert places(site, *HERS) == set()


@on_sqlite
def test_it_says_when_a_reader_keeps_the_sqlite_log_from_being_cleared(inline, monkeypatch):
    monkeypatch.setattr("celerybus.store.backends.sqlite.purging._WAIT_FOR_READERS_MS", 1)
    inline.bus.emit("order.placed", ADA)
    inline.drain()
    with inline.bus.runtime.database.transaction(writes=False) as reader:
        reader.execute(select(tables.events)).all()
        assert not inline.bus.erase("c_7").is_purged
    assert inline.bus.erase("c_7").is_purged
    assert places(inline.site, *HERS) == set()
