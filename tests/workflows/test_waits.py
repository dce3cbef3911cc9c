"""`run.wait_for`."""

from datetime import timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from pydantic import BaseModel, SecretStr
from sqlalchemy import event, select

from celerybus import BusError, RunPending
from celerybus.store import fan_out, tables
from celerybus.store.cursors import START
from celerybus.store.sql import clock
from celerybus.testing.worker import skip_ahead
from tests.workflows.inline import record


def declare_parcel(bus):
    @bus.event("parcel.received")
    class ParcelReceived(BaseModel):
        order_id: str
        weight: Decimal = Decimal(1)
        code: SecretStr | None = None

    return ParcelReceived


def waiting_for(bus, *waits, **options):
    """A workflow that returns the number `n` of each event that it was given."""

    @bus.workflow(**options)
    def waiter(run, order_id) -> list[int | None]:
        events = [run.wait_for(name, match={field: order_id}, timeout=timeout) for name, field, timeout in waits]
        return [each and each.data["n"] for each in events]

    return waiter


def test_a_run_holds_no_process_and_is_woken_by_its_own_event_only(inline):
    bus, Parcel = inline.bus, declare_parcel(inline.bus)
    seen = []

    @bus.workflow
    def take_back(run, order_id: str) -> Decimal:
        parcel = run.wait_for(Parcel, match={"order_id": order_id})
        seen.append(parcel)
        run.sleep(1)
        return parcel.data.weight

    run_id = bus.start(take_back, "o_1")
    inline.drain()
    bus.emit(Parcel(order_id="o_2"))
    inline.drain()
    assert [(each.state, each.claim) for each in inline.site.deliveries()] == [("scheduled", None)]
    assert inline.site.outcomes() == ["postponed"]
    assert inline.site.count(tables.unwanted) == 0
    with pytest.raises(RunPending):
        bus.result(take_back, run_id, timeout=0)

    sent = Parcel(order_id="o_1", code=SecretStr("hush"))
    event_id = bus.emit(sent, metadata={"by": "dock 4"})
    inline.drain()
    assert bus.result(take_back, run_id) == Decimal(1)
    assert seen[0] == seen[1]
    assert (seen[1].id, seen[1].data, seen[1].metadata) == (event_id, sent, {"by": "dock 4"})
    assert seen[1].data.model_fields_set == {"order_id", "code"}
    assert inline.site.count(tables.waits) == 0


@pytest.mark.parametrize("field", ["order_id", "token"])
def test_events_count_from_the_start_and_each_wait_takes_the_oldest_left(inline, field):
    bus = inline.bus
    waiter = waiting_for(bus, *[("a.b", field, 60)] * 4)
    bus.emit("a.b", {field: "o_1", "n": 0})
    run_id = bus.start(waiter, "o_1")
    bus.emit_many([("a.b", {field: "o_10", "n": -1})] * 45)
    bus.emit_many([("a.b", {field: "o_1", "n": n}) for n in (1, 2)])
    inline.drain(waiting=False)
    bus.emit("a.b", {field: "o_1", "n": 3})
    inline.drain()
    assert bus.result(waiter, run_id) == [1, 2, 3, None]


@pytest.mark.parametrize("field", ["order_id", "token"])
@pytest.mark.parametrize("commits", ["before the wait", "during the wait"])
def test_an_event_that_was_emitted_before_the_start_and_commits_after_it_counts(inline, field, commits):
    if inline.site.is_sqlite:
        pytest.skip("SQLite has one writer")
    bus = inline.bus
    waiter = waiting_for(bus, *[("a.b", field, 60)] * 2)
    with inline.site.session() as session:
        with session.begin_nested():
            bus.emit("a.b", {field: "o_1", "n": 1}, session=session)
        for _ in range(3):  # tens of thousands of events come in between
            with inline.transaction() as connection:
                connection.exec_driver_sql("SELECT setval('bus_events_seq_seq', nextval('bus_events_seq_seq') + 9000)")
            bus.emit("a.b", {field: "o_1", "n": 0})
        run_id = bus.start(waiter, "o_1")
        if commits == "during the wait":
            inline.drain(waiting=False)
        session.commit()
    inline.drain(waiting=False)
    assert inline.steps(run_id)[0] == ("(wait for a.b)", "done")
    inline.drain()
    assert bus.result(waiter, run_id) == [1, None]


def test_the_event_of_the_transaction_that_starts_a_run_counts_only_if_it_comes_after_the_start(inline):
    bus = inline.bus
    waiter = waiting_for(bus, *[("a.b", "id", 60)] * 2)
    with inline.site.session() as session, session.begin():
        bus.emit("a.b", {"id": 7, "n": 0}, session=session)
        run_id = bus.start(waiter, "7", session=session)
        bus.emit("a.b", {"id": 7, "n": 1}, session=session)
    inline.drain()
    assert bus.result(waiter, run_id) == [1, None]


def test_the_time_of_the_event_decides_and_not_when_a_worker_comes(inline):
    bus = inline.bus
    waiter = waiting_for(bus, ("a.b", "id", 60))
    in_time, too_late = bus.start(waiter, "x"), bus.start(waiter, "y")
    inline.drain(waiting=False)
    bus.emit("a.b", {"id": "x", "n": 1})
    clock.offset += 100
    bus.emit("a.b", {"id": "y", "n": 2})
    inline.drain()
    assert [bus.result(waiter, each) for each in (in_time, too_late)] == [[1], [None]]


def test_a_timeout_stays_one_and_the_next_wait_gets_the_event(inline):
    bus = inline.bus
    waiter = waiting_for(bus, ("a.b", "id", 5), ("a.b", "id", None))
    run_id = bus.start(waiter, "x")
    inline.drain()
    bus.emit("a.b", {"id": "x", "n": 1})
    inline.drain()
    assert bus.result(waiter, run_id) == [None, 1]


def test_a_delayed_event_counts_once_it_is_due_and_never_if_it_is_cancelled(inline):
    bus = inline.bus
    waiter = waiting_for(bus, *[("a.b", "id", 60)] * 3)
    run_id = bus.start(waiter, "x")
    bus.emit("a.b", {"id": "x", "n": 2}, delay=30)
    assert bus.cancel(bus.emit("a.b", {"id": "x", "n": -1}, delay=10))
    bus.emit("a.b", {"id": "x", "n": 1})
    inline.drain()
    assert bus.result(waiter, run_id) == [1, 2, None]


@pytest.mark.parametrize("is_promoted", [False, True])
def test_a_delayed_event_goes_by_its_due_time_however_late_a_worker_comes(inline, is_promoted):
    bus = inline.bus
    waiter = waiting_for(bus, ("a.b", "id", 50))
    runs = [bus.start(waiter, delay) for delay in (10, 100)]
    inline.drain(waiting=False)
    for delay in (10, 100):
        bus.emit("a.b", {"id": delay, "n": delay}, delay=delay)
    clock.offset += 200
    if is_promoted:
        skip_ahead(bus.runtime.database, 0)
    else:
        with inline.transaction() as connection:
            connection.execute(tables.deliveries.update().values(state="ready"))
    inline.drain()
    assert [bus.result(waiter, each) for each in runs] == [[10], [None]]


@pytest.mark.parametrize("field", ["id", "token"])
def test_an_event_that_was_delayed_before_the_start_counts_if_it_falls_due_after_it(inline, field):
    bus = inline.bus
    waiter = waiting_for(bus, *[("a.b", field, 50)] * 2)
    cancelled = bus.workflow(name="cancelled", key="key", cancel_on={"a.b": field})(lambda run, key: run.sleep(50))
    bus.emit_many([("a.b", {field: "xy", "n": 0})] * 25, delay=19)
    for delay in (1, 20):
        bus.emit("a.b", {field: "x", "n": delay}, delay=delay)
    inline.advance(2)
    runs = bus.start(waiter, "x"), bus.start(cancelled, "x")
    inline.advance(20)
    assert inline.run(runs[1]).status == "compensated"
    inline.drain()
    assert bus.result(waiter, runs[0]) == [20, None]


def test_a_run_of_the_first_release_counts_events_from_the_time_of_its_start(inline):
    bus = inline.bus
    waiter = waiting_for(bus, *[("a.b", "id", 50)] * 2)
    bus.emit("a.b", {"id": "x", "n": 0})
    clock.offset += 1
    run_id = bus.start(waiter, "x")
    with inline.transaction() as connection:
        connection.execute(tables.runs.update().values(last_event=None, snapshot=None))
    bus.emit("a.b", {"id": "x", "n": 1})
    inline.drain()
    assert bus.result(waiter, run_id) == [1, None]
    with inline.transaction() as connection:
        connection.execute(tables.runs.update().values(result=None))
    with pytest.raises(BusError, match="stored no results"):
        bus.result(waiter, run_id)


def test_of_a_list_the_first_to_come_is_taken_each_by_its_own_fields(inline):
    bus, key = inline.bus, UUID(int=5)

    @bus.workflow
    def approve(run) -> list[str]:
        match = {"a.approved": {"id": key, "sum.net": Decimal("2.50")}, "a.rejected": {"request": str(key)}}
        return [run.wait_for(["a.approved", "a.rejected"], match=match).name for _ in range(2)]

    run_id = bus.start(approve)
    inline.drain()
    bus.emit("a.approved", {"id": key, "sum": {"net": 25}})
    bus.emit("a.rejected", {"request": key})
    bus.emit("a.approved", {"id": str(key), "sum": {"net": 2.5}}, priority=10)
    inline.drain()
    assert bus.result(approve, run_id) == ["a.rejected", "a.approved"]


def test_an_event_outlasts_the_retention_while_a_run_may_come_to_wait_for_it(inline):
    bus, Parcel = inline.bus, declare_parcel(inline.bus)

    @bus.workflow
    def slow(run) -> str:
        run.sleep(timedelta(days=30))
        order_id = run.wait_for(Parcel, timeout=0).data.order_id
        run.sleep(timedelta(days=30))
        return order_id

    bus.emit(Parcel(order_id="too early"))
    run_id = bus.start(slow)
    bus.emit(Parcel(order_id="o_1"))
    bus.emit("other.thing", {})
    inline.drain(waiting=False)
    inline.prune()
    assert inline.emitted() == ["parcel.received"]
    inline.drain()
    assert bus.result(slow, run_id) == "o_1"
    inline.prune()
    assert [inline.site.count(each) for each in (tables.events, tables.taken_events, tables.runs)] == [0, 0, 0]


def test_a_fan_out_does_not_wait_for_a_run_that_is_locked_and_the_run_is_woken_later(inline):
    if inline.site.is_sqlite:
        pytest.skip("SQLite has one writer")
    bus = inline.bus
    waiter = waiting_for(bus, ("a.b", "id", None))
    run_id = bus.start(waiter, "x")
    inline.drain()
    bus.emit("a.b", {"id": "x", "n": 1})
    with inline.site.engine.begin() as locking:
        locking.execute(select(tables.deliveries).with_for_update())
        with inline.transaction() as connection:
            assert fan_out.next_batch(connection, START).lanes == set()
    skip_ahead(bus.runtime.database, 1)
    inline.drain()
    assert bus.result(waiter, run_id) == [1]


def test_the_fan_out_of_events_that_no_run_waits_for_has_no_more_statements(embedded):
    bus = embedded.deploy(lambda bus: bus.subscriber("*", name="all")(lambda event, ctx: None))
    waiter = waiting_for(bus, ("a.b", "id", None))

    def cost(name):
        bus.emit(name, {"id": "other"})
        with bus.runtime.database.transaction() as connection:
            mine = []
            event.listen(connection, "before_cursor_execute", lambda *call: mine.append(call[2]))
            fan_out.next_batch(connection, START)
        return len(mine)

    usual = cost("c.d")
    with pytest.raises(RunPending):
        bus.run(waiter, "x", timeout=0.3)
    embedded.wait_until(lambda: embedded.count(tables.waits))
    assert cost("c.d") == usual < cost("a.b")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"match": {"order": "o_1"}}, "has no field 'order' to match. Did you mean 'order_id'"),
        ({"match": {"order_id": ["o_1"]}}, "A list cannot be matched"),
        ({"match": "o_1"}, "match must map"),
        ({"match": {"a.b": {"id": 1}}}, "match has fields for a.b, but the wait is for parcel.received"),
        ({"timeout": -1}, "The timeout of a wait must be"),
    ],
)
def test_a_mistaken_wait_fails_the_run_and_undoes_nothing(inline, arguments, complaint):
    bus, Parcel = inline.bus, declare_parcel(inline.bus)

    @bus.workflow
    def mistaken(run):
        run.step(record, "done", compensate=lambda ctx, _: record(ctx, "undone"))
        run.wait_for(Parcel, **arguments)

    run_id = bus.start(mistaken)
    inline.drain()
    assert (inline.run(run_id).status, inline.site.effects()) == ("failed", ["done"])
    assert complaint in inline.run(run_id).error
