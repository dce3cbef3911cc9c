from collections.abc import Sequence
from datetime import timedelta
from typing import Any, assert_type

from celery import Celery
from pydantic import BaseModel
from sqlalchemy import Select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from celerybus import Bus, Context, Event, Priority
from celerybus.testing import TestBus

bus = Bus(Celery())


@bus.event("order.placed", priority=Priority.CRITICAL)
class OrderPlaced(BaseModel):
    id: str


@bus.event("product.created")
class ProductCreated(BaseModel):
    sku: int


@bus.subscriber(OrderPlaced, key="id", max_retries=3, time_limit=timedelta(seconds=5))
def confirm(event: Event[OrderPlaced], ctx: Context) -> None:
    assert_type(event.data.id, str)
    _: Session = ctx.session
    ctx.emit(ProductCreated(sku=1), delay=5)
    print(event.data.sku)  # error: attr-defined


@bus.subscriber(OrderPlaced)
async def audit(event: Event[OrderPlaced], ctx: Context) -> None:
    assert_type(ctx.async_session, AsyncSession)
    assert_type(await ctx.aemit("audited", {"id": event.data.id}), str)


@bus.subscriber([OrderPlaced, ProductCreated])
def either(event: Event[OrderPlaced | ProductCreated], ctx: Context) -> None: ...


@bus.subscriber("order.*")
def any_order(event: Event[Any], ctx: Context) -> None: ...


@bus.batch_subscriber(ProductCreated, size=10, wait=1)
def index(events: Sequence[Event[ProductCreated]], ctx: Context) -> None: ...


@bus.batch_subscriber("product.*")
async def count(events: Sequence[Event[Any]], ctx: Context) -> None: ...


@bus.subscriber(OrderPlaced)  # error: arg-type
def wrong_payload(event: Event[ProductCreated], ctx: Context) -> None: ...


@bus.batch_subscriber(OrderPlaced)  # error: arg-type
def wrong_payloads(events: Sequence[Event[ProductCreated]], ctx: Context) -> None: ...


@bus.subscriber("order.*")  # error: type-var
def no_context(event: Event[Any]) -> None: ...


@bus.subscriber(OrderPlaced, retries=3)  # error: call-overload
def wrong_option(event: Event[OrderPlaced], ctx: Context) -> None: ...


def emits(session: Session, async_session: AsyncSession) -> None:
    assert_type(bus.emit(OrderPlaced(id="1"), session=session), str)
    bus.emit("wishlist.shared", {"id": "w"}, priority=Priority.LOW, delay=timedelta(hours=1), idempotency_key="k")
    assert_type(bus.emit_many([ProductCreated(sku=1), ("a", {"id": 1})], session=session), list[str])
    bus.emit(OrderPlaced(id=1))  # error: arg-type
    bus.emit(OrderPlaced)  # error: arg-type
    bus.emit("a", [1])  # error: arg-type
    bus.emit("a", delay=[1])  # error: arg-type
    bus.emit("a", session=async_session)  # error: arg-type


async def async_emits(session: Session, async_session: AsyncSession) -> None:
    assert_type(await bus.aemit(OrderPlaced(id="1"), session=async_session), str)
    await bus.aemit("a", session=session)  # error: arg-type


async def tests(testbus: TestBus) -> None:
    assert_type(testbus.emitted(OrderPlaced)[0].data, OrderPlaced)
    testbus.redeliver(to=confirm)
    await testbus.aadvance(timedelta(hours=1), ticks=False)
    await testbus.aadvance([1])  # error: arg-type


async def uses_either_session(ctx: Context) -> None:
    await ctx.session.execute(text("SELECT 1"))
    async with ctx.session.begin_nested():
        await ctx.session.commit()
    await async_emits(ctx.session, ctx.session)
    ctx.session.execute(text("SELECT 1")).all()
    ctx.session.exceute(text("SELECT 1"))  # error: attr-defined


async def keeps_the_types_of_results(ctx: Context, query: Select[int]) -> int:
    assert_type(ctx.session.execute(query).scalar_one(), int)
    assert_type((await ctx.session.scalars(query)).one(), int)
    if (found := await ctx.session.scalar(query)) is None:
        return ctx.session.get_one(OrderPlaced, 1).total
    return found
