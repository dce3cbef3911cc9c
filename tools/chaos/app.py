"""The application under test. It sets its broker and its database, and leaves every other setting alone."""

import asyncio
import os
import time
from collections.abc import Sequence
from pathlib import Path

from celery import Celery
from pydantic import BaseModel

from celerybus import Bus, Context, Event, JobContext, PermanentError, Priority, Run
from celerybus.channels import SmtpChannel
from chaos import books, rogues, sabotage, splitting
from chaos.releases import Growing, renamed
from chaos.traces import call_out, effect

app = Celery("chaos", broker=os.environ["CHAOS_BROKER_URL"])
app.conf.bus_database_url = os.environ["CHAOS_DATABASE_URL"]
if schema := os.environ.get("CHAOS_SCHEMA"):
    app.conf.bus_schema = schema
bus = Bus(app)
bus.add_channel(
    "email",
    SmtpChannel.from_url(
        os.environ["CHAOS_SMTP_URL"], sender="shop@example.com", templates=Path(__file__).with_name("templates")
    ),
)
rogues.subscribe(bus)
split = splitting.declare(bus)
if os.environ.get("CHAOS_BREAK_FENCE"):
    sabotage.break_fence()
if os.environ.get("CHAOS_BREAK_RETRIES"):
    sabotage.break_retries()


@bus.event("order.placed")
class OrderPlaced(Growing):
    id: int
    customer: int
    notes: str


@bus.event("order.paid", priority=Priority.CRITICAL)
class OrderPaid(BaseModel):
    id: int


@bus.event("order.fulfilled", priority=Priority.LOW)
class OrderFulfilled(BaseModel):
    id: int


class Order(Growing):
    id: int


class PlannedFailure(Exception):
    pass


def _begin(what: str, event: Event[OrderPlaced], key: str) -> int:
    call_out(what, event.data.id, event.id, key)
    if event.data.notes != books.notes_on(event.data.id):
        raise PermanentError("The payload is not as it was sent.")
    return event.data.id


def _fail_as_planned(ctx: Context, order: int) -> None:
    if books.fails_at_first(order) and ctx.attempt == 1:
        raise PlannedFailure


@bus.subscriber(OrderPlaced, threads=4, **renamed("take_payment"))
def take_payment(event: Event[OrderPlaced], ctx: Context) -> None:
    order = _begin("sync", event, ctx.idempotency_key)
    ctx.session.execute(*effect("sync", order))
    if books.is_paid(order):
        ctx.emit(OrderPaid(id=order))
        ctx.session.commit()  # must not make the work above outlive a fault below
        time.sleep(0.02)
    _fail_as_planned(ctx, order)


@bus.subscriber(OrderPlaced, **renamed("call_partner"))
async def call_partner(event: Event[OrderPlaced], ctx: Context) -> None:
    order = _begin("async", event, ctx.idempotency_key)
    await asyncio.sleep(0.25)  # so that every fault finds some under way, with no transaction open
    await ctx.async_session.execute(*effect("async", order))
    _fail_as_planned(ctx, order)


@bus.subscriber(OrderPlaced, key="customer", threads=4, **renamed("post_to_ledger"))
def post_to_ledger(event: Event[OrderPlaced], ctx: Context) -> None:
    order = _begin("keyed", event, ctx.idempotency_key)
    ctx.session.execute(*effect("keyed", order))
    _fail_as_planned(ctx, order)


@bus.batch_subscriber(OrderPlaced, size=100, wait=0.2, **renamed("index_orders"))
def index_orders(events: Sequence[Event[OrderPlaced]], ctx: Context) -> None:
    ctx.session.execute(*effect("batch", *(_begin("batch", event, event.id) for event in events)))


@bus.subscriber(OrderPaid, threads=4, **renamed("confirm"))
def confirm(event: Event[OrderPaid], ctx: Context) -> None:
    order = event.data.id
    call_out("confirm", order, event.id, ctx.idempotency_key)
    ctx.notify(to="ann@example.com", channel="email", template="receipt", data={"order": order}, resource_id=str(order))
    ctx.start(fulfil, Order(id=order))
    ctx.start(split, order)


@bus.subscriber(OrderFulfilled, **renamed("close_order"))
def close_order(event: Event[OrderFulfilled], ctx: Context) -> None:
    call_out("fulfilled", event.data.id, event.id, ctx.idempotency_key)
    ctx.session.execute(*effect("fulfilled", event.data.id))
    ctx.start(fulfil, Order(id=event.data.id))  # must start nothing, whichever release began the first run


def _step(ctx: Context, what: str, order: Order) -> Order:
    call_out(what, order.id, ctx.idempotency_key)
    ctx.session.execute(*effect(what, order.id))
    return order


def reserve(ctx: Context, order: Order) -> Order:
    return _step(ctx, "reserved", order)


def release(ctx: Context, order: Order) -> None:
    _step(ctx, "released", order)


async def charge(ctx: Context, order: Order) -> Order:
    call_out("charged", order.id, ctx.idempotency_key)
    await asyncio.sleep(0.02)
    await ctx.async_session.execute(*effect("charged", order.id))
    return order


def refund(ctx: Context, order: Order) -> None:
    _step(ctx, "refunded", order)


def ship(ctx: Context, order: Order) -> None:
    _step(ctx, "shipped", order)
    if books.cannot_ship(order.id):
        raise PermanentError("The order cannot be shipped.")


@bus.workflow(once=True, threads=4, **renamed("fulfil"))
def fulfil(run: Run, order: Order) -> None:
    reserved = run.step(reserve, order, compensate=release)
    run.step(charge, reserved, compensate=refund)
    run.emit(OrderFulfilled(id=order.id))
    run.sleep(3)  # so that every deploy finds some runs half done
    run.step(ship, order)


@bus.job(every=1, catch_up="all", **renamed("tick"))
def tick(ctx: JobContext) -> None:
    second = int(ctx.scheduled_for.timestamp())
    call_out("tick", second, ctx.idempotency_key)
    ctx.session.execute(*effect("tick", second))
