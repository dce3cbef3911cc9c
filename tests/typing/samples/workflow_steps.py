from typing import assert_type

from celery import Celery
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from celerybus import Bus, Context, Run

bus = Bus(Celery())


def reserve(ctx: Context, order_id: str, quantity: int) -> int:
    return quantity


def release(ctx: Context, reservation: int) -> None: ...


async def capture(ctx: Context, order_id: str) -> str:
    return order_id


async def refund(ctx: Context, payment: str) -> None: ...


@bus.workflow(key="order_id", once=True)
def fulfil(run: Run, order_id: str) -> None:
    assert_type(run.step(reserve, order_id, 2, compensate=release, max_retries=3), int)
    assert_type(run.step(capture, order_id, compensate=refund, on_unknown="hold"), str)
    run.sleep(60)
    run.emit("order.fulfilled", {"id": order_id})


@bus.workflow
def mistakes(run: Run, order_id: str) -> None:
    run.step(reserve, order_id, "two")  # error: arg-type
    run.step(reserve, order_id)  # error: arg-type
    run.step(capture, 1)  # error: arg-type
    run.step(reserve, order_id, 2, compensate=refund)  # error: arg-type
    run.step(capture, order_id, compensate=release)  # error: misc


@bus.workflow()  # error: type-var
def no_run(order_id: str) -> None: ...


async def starts(ctx: Context, session: Session) -> None:
    assert_type(bus.start(fulfil, "1", session=session), str)
    assert_type(ctx.start(fulfil, "1"), str)
    assert_type(await ctx.astart(fulfil, "1"), str)
    assert_type(await bus.astart(fulfil, "1"), str)
    bus.start(fulfil, 1)  # error: call-overload
    bus.start(fulfil, 1, session=session)  # error: arg-type
    ctx.start(fulfil, 1)  # error: arg-type
    ctx.start(fulfil)  # error: call-arg


@bus.workflow
def ship(run: Run, order_id: str, parcels: int, *, express: bool = False) -> None: ...


async def starts_with_keywords(ctx: Context, session: Session, async_session: AsyncSession) -> None:
    assert_type(bus.start(ship, order_id="1", parcels=2), str)
    assert_type(bus.start(ship, "1", parcels=2, express=True), str)
    assert_type(bus.start(ship, order_id="1", parcels=2, session=session), str)
    assert_type(bus.start(ship, "1", 2, express=True, session=session), str)
    assert_type(await bus.astart(ship, "1", parcels=2, session=async_session), str)
    assert_type(ctx.start(ship, "1", parcels=2), str)
    assert_type(await ctx.astart(ship, order_id="1", parcels=2), str)
    bus.start(ship, "1", parcels="two")  # error: arg-type
    bus.start(ship, 1, parcels=2, session=session)  # error: arg-type
    bus.start(ship, "1", 2, session=async_session)  # error: call-arg
    ctx.start(ship, "1", parcel=2)  # error: call-arg
