"""A replay sends and starts nothing again, however far down the chain, and whatever has been pruned."""

from datetime import UTC, datetime
from itertools import count

import pytest

from celerybus import BusError, PermanentError
from celerybus.operations import Selection
from celerybus.store import tables
from tests.workflows.inline import record

MAIL = {"to": "ada@example.com", "channel": "push", "template": "thanks"}


@pytest.fixture
def sent(inline):
    notifications = []
    inline.bus.add_channel("push", notifications.append)
    return notifications


def paying(bus, **options):
    @bus.workflow(**options)
    def pay(run, order_id, detail=None):
        run.step(record, f"paid {order_id}")

    return pay


def keep_for_ever(bus, name):
    """A failed delivery keeps its event from being pruned."""

    @bus.subscriber(name)
    def refuse(event, ctx):
        raise PermanentError


@pytest.mark.parametrize("options", [{}, {"key": "order_id"}])
def test_a_replay_starts_no_second_run_though_it_starts_what_is_new(inline, options):
    pay, orders, varying, run_ids = paying(inline.bus, **options), [1, 2], count(), []

    @inline.bus.subscriber("cart.closed")
    def collect(event, ctx):
        run_ids.append({order: ctx.start(pay, order, next(varying)) for order in orders})

    inline.deploy()
    event_id = inline.bus.emit("cart.closed")
    inline.drain()
    orders[:] = [3, 2, 1]
    inline.replay("collect", event_id)
    assert inline.site.effects() == ["paid 1", "paid 2", "paid 3"]
    assert run_ids[0].items() < run_ids[1].items()
    inline.bus.emit("cart.closed")
    inline.drain()
    assert len(inline.site.effects()) == 6


def test_each_of_two_alike_starts_runs_and_an_async_replay_is_told_their_ids(inline):
    pay, run_ids = paying(inline.bus), []

    @inline.bus.subscriber("cart.closed")
    async def collect(event, ctx):
        run_ids.append([ctx.start(pay, 1), ctx.start(pay, 1), await ctx.astart(pay, 1)])

    inline.deploy()
    inline.bus.emit("cart.closed")
    inline.drain()
    inline.replay("collect")
    assert run_ids[0] == run_ids[1]
    assert (
        [inline.run(run_id).status for run_id in run_ids[0]]
        == ["succeeded"] * 3
        == ["succeeded"] * inline.site.count(tables.runs)
    )


def test_a_start_that_met_an_unfinished_run_does_not_run_when_it_is_replayed(inline):
    pay = paying(inline.bus, key="order_id")
    inline.bus.subscriber("cart.closed", name="collect", priority=10)(lambda event, ctx: ctx.start(pay, 1, event.id))
    inline.deploy()
    inline.operations.pause("pay")
    inline.bus.emit_many([("cart.closed", {})] * 2)
    inline.drain()
    inline.operations.resume("pay")
    inline.drain()
    inline.replay("collect")
    assert inline.site.effects() == ["paid 1"]


def test_each_tick_page_step_and_notification_starts_its_own_run(inline):
    bus, pay = inline.bus, paying(inline.bus)
    bus.add_channel("push", lambda notification: bus.start(pay, 1))

    @bus.workflow
    def twice(run):
        for _ in range(2):
            run.step(lambda ctx: ctx.start(pay, 1))

    @bus.job(every=3600)
    def sweep(ctx):
        for _ in ctx.pages(tables.handlers.select().where(tables.handlers.c.kind == "workflow"), size=1):
            ctx.start(twice)
            ctx.notify(**MAIL)

    for _ in range(2):
        inline.run_job("sweep")
    assert len(inline.site.effects()) == 2 * 2 * 3


def chain(inline, delay=None):
    """Event, event, run, event, and then a mail and a run. No two passes have the same payloads."""
    bus, pay, varying = inline.bus, paying(inline.bus), count()

    @bus.subscriber("order.placed")
    def invoice(event, ctx):
        ctx.emit("invoice.issued", {"id": next(varying)}, delay=delay, correlation_id="order 1")

    @bus.workflow
    def book(run, at):
        run.step(lambda ctx: ctx.emit("invoice.booked", {"entry": next(varying)}, delay=delay))

    @bus.subscriber("invoice.issued")
    def begin(event, ctx):
        ctx.start(book, datetime.now(UTC))
        ctx.notify(**MAIL, resource_id="issued")

    @bus.subscriber("invoice.booked")
    def finish(event, ctx):
        ctx.notify(**MAIL, resource_id="booked")
        ctx.start(pay, 1)


@pytest.mark.parametrize("delay", [None, 3600])
@pytest.mark.parametrize(
    ("kept", "subscriber"), [("order.placed", "invoice"), ("invoice.issued", "begin"), ("invoice.booked", "finish")]
)
def test_keys_last_as_long_as_any_link_of_their_chain_and_no_longer(inline, sent, kept, subscriber, delay):
    chain(inline, delay)
    keep_for_ever(inline.bus, kept)
    inline.deploy()
    inline.bus.emit("order.placed")
    inline.drain()
    for _ in range(2):
        inline.prune()
        assert inline.emitted() == [kept]
        inline.replay(subscriber)
    assert (len(sent), inline.site.effects()) == (2, ["paid 1"])

    inline.operations.discard(Selection(everything=True))
    inline.prune()
    left = [tables.events, tables.notifications, tables.runs, tables.run_keys]
    assert [inline.site.count(table) for table in left] == [0] * 4


def test_keys_last_for_an_event_that_a_replay_emitted_and_that_outlives_the_rest(inline, sent):
    chain(inline)
    inline.deploy()
    inline.bus.emit("order.placed")
    inline.drain()
    inline.operations.pause("begin")
    inline.replay("invoice")
    inline.prune()
    assert inline.emitted() == ["invoice.issued"]
    inline.operations.resume("begin")
    inline.drain()
    assert (len(sent), inline.site.effects()) == (2, ["paid 1"])


def causes(inline, table):
    return [row.causation_id for row in inline.site.rows(table.select().order_by(table.c.seq))]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_batch_says_which_event_an_effect_is_for(inline, sent, is_async):
    pay = paying(inline.bus)

    def plain(events, ctx):
        for event in events:
            ctx.for_event(event).emit("order.indexed")
            ctx.for_event(event).notify(**MAIL)
            ctx.for_event(event).start(pay, 1)

    async def awaiting(events, ctx):
        for event in events:
            await ctx.for_event(event).aemit("order.indexed")
            await ctx.for_event(event).anotify(**MAIL)
            await ctx.for_event(event).astart(pay, 1)

    inline.bus.batch_subscriber("order.placed", name="index")(awaiting if is_async else plain)
    inline.deploy()
    ids = inline.bus.emit_many([("order.placed", {"id": "shared"})] * 3)
    inline.drain()
    assert causes(inline, tables.events)[3:] == ids
    inline.replay("index", *ids[1:])
    assert causes(inline, tables.notifications) == causes(inline, tables.runs) == ids


def test_a_batchs_other_effects_belong_to_no_event_and_are_not_repeated(inline, sent):
    pay = paying(inline.bus)

    @inline.bus.batch_subscriber("order.placed")
    def index(events, ctx):
        ctx.emit("index.updated")
        ctx.notify(**MAIL, resource_id="ada")
        for event in events:
            ctx.notify(**MAIL, resource_id=event.data["id"])
            ctx.start(pay, event.data["id"])
        with pytest.raises(BusError, match="one of the events of this batch"):
            ctx.for_event("evt_1")

    inline.deploy()
    ids = inline.bus.emit_many([("order.placed", {"id": number, "customer_id": "ada"}) for number in range(3)])
    inline.drain()
    updated = inline.site.rows(tables.events.select().where(tables.events.c.name == "index.updated"))
    assert [(event.causation_id, event.correlation_id) for event in updated] == [(None, None)]
    inline.replay("index", *ids[1:])
    assert causes(inline, tables.notifications) == [None, *ids]
    assert causes(inline, tables.runs) == [None] * 3


def test_a_loop_through_a_batch_is_stopped(inline):
    inline.bus.batch_subscriber("ping", name="echo")(lambda events, ctx: ctx.emit("ping"))
    inline.deploy()
    inline.bus.emit("ping")
    inline.drain()
    assert "Stopped an event loop" in inline.site.deliveries()[0].error


def test_a_replay_that_emits_in_another_order_starts_only_what_is_new(inline):
    pay, orders = paying(inline.bus), [1, 2]
    inline.bus.subscriber("cart.closed", name="split")(
        lambda event, ctx: ctx.emit_many([("order.placed", {"id": order}) for order in orders])
    )
    inline.bus.subscriber("order.placed", name="collect")(lambda event, ctx: ctx.start(pay, event.data["id"]))
    inline.deploy()
    inline.bus.emit("cart.closed")
    inline.drain()
    orders[:] = [3, 2, 1]
    inline.replay("split")
    assert sorted(inline.site.effects()) == ["paid 1", "paid 2", "paid 3"]


def test_a_batchs_start_is_known_again_beside_an_id_that_all_its_events_share(inline):
    pay = paying(inline.bus)

    @inline.bus.batch_subscriber("order.placed")
    def collect(events, ctx):
        for event in events:
            ctx.start(pay, event.data["id"], {"shop_id": "ours"})

    inline.deploy()
    ids = inline.bus.emit_many([("order.placed", {"id": number, "shop_id": "ours"}) for number in range(3)])
    inline.drain()
    inline.replay("collect", *ids[1:])
    assert inline.site.count(tables.runs) == 3
