"""What users see of partitions and shared limits, in `testbus` on both databases."""

from datetime import timedelta

import pytest
from celery import Celery
from pydantic import BaseModel

from celerybus import Bus, BusError, PermanentError, Priority, RetryLater, RunPending
from celerybus.operations import Operations, Selection
from celerybus.store.urls import database_url
from celerybus.testing import TestBus

HOUR = timedelta(hours=1)


@pytest.fixture
def bus(tmp_path):
    app = Celery("tests", set_as_current=False)
    app.conf.update(bus_database_url=f"sqlite:///{tmp_path}/unused.db", broker_url="memory://")
    bus = Bus(app)
    subscribe(bus, "unused")  # so that `testbus` makes the tables
    return bus


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def place(request):
    return None if request.param == "sqlite" else database_url(request.getfixturevalue("postgres").create_database())


@pytest.fixture
def testbus(bus, place):
    with TestBus(bus, place) as made:
        yield made


def subscribe(bus, name="listed", **options):
    seen = []
    bus.subscriber(name, name=name, **options)(lambda event, ctx: seen.append(event.data.get("n")))
    return seen


def emit(bus, names, event="listed", **options):
    """`a1` is an event of the seller `a`."""
    bus.emit_many([(event, {"seller": name[0], "n": name}) for name in names.split()], **options)


def test_partitions_take_turns_within_each_level(bus, testbus):
    seen = subscribe(bus, partition="seller")
    emit(bus, "a1 a2 a3 a4 b1 b2 c1")
    emit(bus, "d1", priority=Priority.LOW)
    emit(bus, "a5 a6 b3", priority=Priority.HIGH)
    testbus.drain()

    assert " ".join(seen) == "a5 b3 a6 a1 b1 c1 a2 b2 a3 a4 d1"


def test_an_id_is_one_partition_however_it_is_typed_and_events_without_one_share_another(bus, testbus):
    seen = []
    options = {"partition": {"listed": "seller", "sold": "vendor"}, "partition_rate_limit": "1/h"}
    bus.subscriber(["listed", "sold"], name="both", **options)(lambda event, ctx: seen.append(event.data))
    bus.emit_many([("listed", {"seller": 7}), ("sold", {"vendor": "7"}), ("sold", {}), ("listed", {"seller": None})])
    testbus.drain()

    assert seen == [{"seller": 7}, {}]


def test_each_partition_has_its_own_rate_which_outlasts_its_work(bus, testbus):
    seen = subscribe(bus, partition="seller", partition_rate_limit="2/h")
    emit(bus, "a1 a2 a3 a4 a5 b1 b2")
    testbus.drain()
    emit(bus, "b3 c1", priority=Priority.HIGH)
    testbus.advance(0.9 * HOUR)
    assert " ".join(seen) == "a1 b1 a2 b2 c1"

    testbus.advance(0.2 * HOUR)
    assert sorted(seen[5:]) == ["a3", "a4", "b3"]
    testbus.advance(HOUR)
    assert seen[8:] == ["a5"]


def test_a_key_keeps_its_order_through_a_retry_and_holds_up_no_other(bus, testbus):
    seen, postponed = [], []

    @bus.subscriber("listed", partition="seller", key="item", partition_concurrency=1)
    def in_order(event, ctx):
        if not postponed:
            postponed.append(event)
            raise RetryLater(60)
        seen.append(event.data["n"])

    items = ["ax1", "ax2", "ay1", "bx3", "bz1"]
    bus.emit_many([("listed", {"seller": each[0], "item": each[1], "n": each}) for each in items])
    testbus.drain()
    assert sorted(seen) == ["ay1", "bz1"]
    testbus.advance(61)
    assert seen[2:] == ["ax1", "ax2", "bx3"]


def test_debounced_deliveries_keep_to_their_partitions_rate(bus, testbus):
    seen = subscribe(bus, partition="seller", partition_rate_limit="1/h", key="n", debounce=5)
    emit(bus, "a1 a1 a2 a2 b1 b1")
    testbus.advance(10)
    assert sorted(seen) == ["a1", "b1"]
    testbus.advance(2 * HOUR)
    assert seen[2:] == ["a2"]


@pytest.mark.parametrize("partition", ["seller", {"listed": "seller"}])
def test_a_debounce_without_a_key_keeps_the_last_event_of_each_partition(bus, testbus, partition):
    seen = subscribe(bus, partition=partition, debounce=5)
    emit(bus, "a1 b1 a2 c1 b2")
    bus.emit("listed", {"n": "no seller"})
    testbus.advance(10)
    assert sorted(seen) == ["a2", "b2", "c1", "no seller"]


def test_a_batch_is_of_one_partition_and_gathers_by_itself(bus, testbus):
    batches = []

    @bus.batch_subscriber("listed", size=3, wait=60, partition="seller")
    def index(events, ctx):
        batches.append(" ".join(event.data["n"] for event in events))

    emit(bus, "a1 b1 a2 c1 a3 a4 b2")
    testbus.drain()
    assert batches == ["a1 a2 a3"]
    emit(bus, "b3")
    testbus.drain()
    assert batches[1:] == ["b1 b2 b3"]
    testbus.advance(61)
    assert sorted(batches[2:]) == ["a4", "c1"]


def test_a_bad_event_is_found_under_a_rate_while_other_partitions_go_on(bus, testbus):
    calls = []

    @bus.batch_subscriber("listed", size=8, partition="seller", partition_rate_limit="1/m", max_retries=0)
    def index(events, ctx):
        calls.append(events[0].data["seller"])
        if any(event.data["n"] == "a0" for event in events):
            raise ValueError

    emit(bus, " ".join(f"{seller}{n}" for seller in "abcdefg" for n in range(8 if seller == "a" else 64)))
    failures = testbus.advance(270, raise_errors=False)

    assert len(failures) == 1
    assert [calls.count(seller) for seller in "abcdefg"] == [5] * 7


@pytest.mark.parametrize("limit", [{"rate_limit": "1/m"}, {"partition": "seller", "partition_rate_limit": "1/m"}])
def test_a_search_under_a_rate_tries_each_half_once_and_then_batches_are_full_again(bus, testbus, limit):
    sizes = []

    @bus.batch_subscriber("listed", size=8, **limit)
    def index(events, ctx):
        sizes.append(len(events))
        if any(event.data["n"] == "a5" for event in events):
            raise PermanentError("refused")

    emit(bus, " ".join(f"a{n}" for n in range(16)))

    assert len(testbus.advance(HOUR, raise_errors=False)) == 1
    assert sizes == [8, 4, 4, 2, 1, 1, 2, 8]


@pytest.mark.parametrize("limit", [{"rate_limit": "1/m"}, {"partition": "seller", "partition_rate_limit": "1/m"}])
def test_an_outage_under_a_rate_costs_few_calls_and_the_retry_is_a_full_batch(bus, testbus, limit):
    sizes, is_down = [], True

    @bus.batch_subscriber("listed", size=64, retry_backoff=HOUR, retry_jitter=False, **limit)
    def index(events, ctx):
        sizes.append(len(events))
        if is_down:
            raise ConnectionError

    emit(bus, " ".join(f"a{n}" for n in range(64)))
    testbus.advance(HOUR / 2, raise_errors=False)
    assert sizes == [64, 32, 16, 8, 4, 2, 1, 1, 2, 1, 61]
    is_down = False
    testbus.advance(HOUR)
    assert sum(sizes[11:]) == 64
    assert len(sizes[14:]) <= 2  # the 61 fall due a moment apart


@pytest.mark.parametrize("field", ["to", "tenant", "shop"])
def test_a_channel_is_partitioned_by_recipient_tenant_or_data(bus, testbus, field):
    bus.add_channel("sms", lambda notification: None, partition=field)
    for name in ("a1", "a2", "a3", "b1"):
        told = {"to": "x", "tenant": "x", "shop": "x", field: name[0]}
        bus.notify(channel="sms", template=name, to=told["to"], tenant=told["tenant"], data={"shop": told["shop"]})
    testbus.drain()

    assert [each.template for each in testbus.sent()] == ["a1", "b1", "a2", "a3"]


def test_runs_and_their_branches_are_in_their_parameters_partition(bus, testbus):
    shipped = []

    def ship(ctx, parcel: str) -> None:
        shipped.append(parcel)

    @bus.workflow(partition="seller", partition_concurrency=1)
    def fulfil(run, parcels: list[str], seller: str = "a") -> None:
        run.map(ship, parcels)

    bus.start(fulfil, ["a1", "a2", "a3"])
    bus.start(fulfil, ["b1", "b2", "b3"], seller="b")
    testbus.drain()

    assert " ".join(shipped) == "a1 b1 a2 b2 a3 b3"


def test_a_run_that_sleeps_or_forks_holds_no_place_and_a_child_workflow_has_its_own_partitions(bus, testbus):
    @bus.workflow(partition="seller", partition_rate_limit="1/h")
    def buy_from(run, seller: str) -> str:
        return seller

    @bus.workflow(partition="customer", partition_concurrency=1)
    def check_out(run, customer: str, sellers: list[str]) -> list[str]:
        run.sleep(60)
        return run.map(buy_from, sellers)

    bus.start(check_out, "c", ["a", "a"])
    bus.start(check_out, "c", ["b", "c"])
    testbus.advance(61)
    assert [run.status == "succeeded" for run in testbus.runs(check_out)] == [False, True]
    testbus.advance(HOUR)
    assert [run.status for run in testbus.runs(check_out)] == ["succeeded"] * 2


def test_a_retry_by_an_operator_keeps_to_the_rate(bus, testbus):
    attempts = []

    @bus.subscriber("listed", partition="seller", partition_rate_limit="1/h")
    def fails_once(event, ctx):
        attempts.append(event.data["n"])
        if len(attempts) == 1:
            raise PermanentError("not yet")

    emit(bus, "a1")
    testbus.drain(raise_errors=False)
    assert Operations(bus).retry(Selection(everything=True)) == 1
    testbus.advance(0.9 * HOUR)
    assert attempts == ["a1"]
    testbus.advance(0.2 * HOUR)
    assert attempts == ["a1", "a1"]


def test_an_operator_cancels_and_discards_runs_that_wait_for_their_turn(bus, testbus):
    @bus.workflow(partition="seller", partition_rate_limit="1/h")
    def export(run, seller: str) -> None: ...

    operations = Operations(bus)
    _, cancelled, discarded = (bus.start(export, "a") for _ in range(3))
    testbus.drain()
    operations.cancel(cancelled)
    assert operations.discard(Selection(ids=[discarded])) == 1
    testbus.advance(2 * HOUR, raise_errors=False)

    assert [run.status for run in testbus.runs(export)] == ["succeeded", "compensated", "discarded"]
    assert operations.status().partitions.largest == []


def test_the_handlers_rate_opens_on_time_while_a_partition_is_held_for_longer(bus, testbus):
    seen = subscribe(bus, partition="seller", partition_rate_limit="1/h", rate_limit="1/m")
    emit(bus, "a1 a2 b1 c1")
    testbus.advance(150)
    assert seen == ["a1", "b1", "c1"]


def test_a_run_here_and_now_keeps_to_its_partitions_rate(bus, testbus):
    @bus.workflow(partition="seller", partition_rate_limit="1/h")
    def quote(run, seller: str) -> str:
        return seller

    assert bus.run(quote, "a") == "a"
    with pytest.raises(RunPending):
        bus.run(quote, "a", timeout=0.3)
    assert bus.run(quote, "b") == "b"
    testbus.advance(2 * HOUR)
    assert [run.status for run in testbus.runs(quote)] == ["succeeded"] * 3


def test_handlers_share_a_rate_in_turns_and_urgent_work_has_it_first(bus, testbus):
    erp = bus.limit("erp", rate_limit="1/m")
    orders, refunds = subscribe(bus, "ordered", limit=erp), subscribe(bus, "refunded", limit=erp, partition="seller")
    bus.add_channel("fax", lambda notification: None, limit=erp)
    emit(bus, "a1 a2 a3 a4 a5", "ordered")
    emit(bus, "a1 a2 a3 a4 a5", "refunded")
    testbus.advance(190)
    assert (len(orders), len(refunds)) == (2, 2)

    bus.notify(channel="fax", to="1", template="alarm", priority=Priority.HIGH)
    testbus.advance(60)
    assert (len(orders), len(refunds), len(testbus.sent())) == (2, 2, 1)
    testbus.advance(HOUR)
    assert (len(orders), len(refunds)) == (5, 5)


class Listed(BaseModel):
    seller_id: str


def misspell_a_field(bus):
    subscribe(bus, partition="sellerid")
    bus.event("listed")(Listed)
    bus.migrate()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda bus: subscribe(bus, partition_concurrency=2), "need a partition="),
        (lambda bus: subscribe(bus, partition=3), "partition must be the name of a field"),
        (lambda bus: subscribe(bus, partition="seller.id"), "cannot be a nested field.*'seller_id'"),
        (lambda bus: subscribe(bus, partition={"listed": "seller.id"}), "cannot be a nested field"),
        (lambda bus: bus.add_channel("chat", lambda notification: None, partition="data.shop"), "a nested field"),
        (lambda bus: subscribe(bus, partition={"sold": "id"}), "partition names no field for 'listed'"),
        (lambda bus: subscribe(bus, partition="a", partition_concurrency=0), "partition_concurrency must be a whole"),
        (lambda bus: subscribe(bus, partition="a", partition_rate_limit="9"), "partition_rate_limit must look like"),
        (lambda bus: bus.workflow(name="w", partition="sel")(lambda run, sell: None), "partition='sel'.*'sell'"),
        (misspell_a_field, "partition='sellerid'.*'seller_id'"),
        (lambda bus: subscribe(bus, limit="erp"), r"what bus.limit\(name, ...\) returns"),
        (lambda bus: bus.limit("erp"), "needs a concurrency="),
        (lambda bus: [bus.limit("erp", concurrency=n) for n in (1, 2)], "Two limits are named 'erp'"),
    ],
)
def test_a_mistake_is_named(bus, mistake, message):
    with pytest.raises(BusError, match=message):
        mistake(bus)
