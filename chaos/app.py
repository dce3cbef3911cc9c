"""The application under test. It sets its broker and its database, and leaves every other setting alone."""

import asyncio
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from celery import Celery
from pydantic import BaseModel
from sqlalchemy import insert

from celerybus import Bus, Context, Event, JobContext, PermanentError, Priority, Run
from celerybus.channels import SmtpChannel
from chaos import books, sabotage

app = Celery("chaos", broker=os.environ["CHAOS_BROKER_URL"])
app.conf.bus_database_url = os.environ["CHAOS_DATABASE_URL"]
bus = Bus(app)
bus.add_channel(
    "email",
    SmtpChannel.from_url(
        os.environ["CHAOS_SMTP_URL"], sender="shop@example.com", templates=Path(__file__).with_name("templates")
    ),
)
if os.environ.get("CHAOS_BREAK_FENCE"):
    sabotage.break_fence()


@bus.event("order.placed")
class OrderPlaced(BaseModel):
    id: int
    customer: int


@bus.event("order.paid", priority=Priority.CRITICAL)
class OrderPaid(BaseModel):
    id: int


@bus.event("order.fulfilled", priority=Priority.LOW)
class OrderFulfilled(BaseModel):
    id: int


class PlannedFailure(Exception):
    pass


def _effect(what: str, *subjects: int) -> tuple[Any, list[dict[str, object]]]:
    return insert(books.effects), [{"what": what, "subject": subject} for subject in subjects]


def _fail_as_planned(ctx: Context, order: int) -> None:
    if books.fails_at_first(order) and ctx.attempt == 1:
        raise PlannedFailure


@bus.subscriber(OrderPlaced)
def take_payment(event: Event[OrderPlaced], ctx: Context) -> None:
    ctx.session.execute(*_effect("sync", event.data.id))
    if books.is_paid(event.data.id):
        ctx.emit(OrderPaid(id=event.data.id))
        ctx.session.commit()  # must not make the work above outlive a fault below
        time.sleep(0.02)
    _fail_as_planned(ctx, event.data.id)


@bus.subscriber(OrderPlaced)
async def call_partner(event: Event[OrderPlaced], ctx: Context) -> None:
    await asyncio.sleep(0.25)  # so that every fault finds some under way, with no transaction open
    await ctx.async_session.execute(*_effect("async", event.data.id))
    _fail_as_planned(ctx, event.data.id)


@bus.subscriber(OrderPlaced, key="customer")
def post_to_ledger(event: Event[OrderPlaced], ctx: Context) -> None:
    ctx.session.execute(*_effect("keyed", event.data.id))
    _fail_as_planned(ctx, event.data.id)


@bus.batch_subscriber(OrderPlaced, size=100, wait=0.2)
def index_orders(events: Sequence[Event[OrderPlaced]], ctx: Context) -> None:
    ctx.session.execute(*_effect("batch", *(event.data.id for event in events)))


@bus.subscriber(OrderPaid)
def confirm(event: Event[OrderPaid], ctx: Context) -> None:
    order = event.data.id
    ctx.notify(to="ann@example.com", channel="email", template="receipt", data={"order": order}, resource_id=str(order))
    ctx.start(fulfil, order)


@bus.subscriber(OrderFulfilled)
def close_order(event: Event[OrderFulfilled], ctx: Context) -> None:
    ctx.session.execute(*_effect("fulfilled", event.data.id))


def reserve(ctx: Context, order: int) -> int:
    ctx.session.execute(*_effect("reserved", order))
    return order


def release(ctx: Context, order: int) -> None:
    ctx.session.execute(*_effect("released", order))


async def charge(ctx: Context, order: int) -> int:
    await asyncio.sleep(0.02)
    await ctx.async_session.execute(*_effect("charged", order))
    return order


def refund(ctx: Context, order: int) -> None:
    ctx.session.execute(*_effect("refunded", order))


def ship(ctx: Context, order: int) -> None:
    ctx.session.execute(*_effect("shipped", order))
    if books.cannot_ship(order):
        raise PermanentError("The order cannot be shipped.")


@bus.workflow
def fulfil(run: Run, order: int) -> None:
    run.step(reserve, order, compensate=release)
    run.step(charge, order, compensate=refund)
    run.emit(OrderFulfilled(id=order))
    run.step(ship, order)


@bus.job(every=1, catch_up="all")
def tick(ctx: JobContext) -> None:
    ctx.session.execute(*_effect("tick", int(ctx.scheduled_for.timestamp())))
