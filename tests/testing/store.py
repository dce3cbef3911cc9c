"""A small application, with an engine and a sessionmaker of its own on a "production" database."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace

from celery import Celery
from pydantic import BaseModel
from sqlalchemy import create_engine, select
from sqlalchemy.orm import sessionmaker

from celerybus import Bus, PermanentError, Priority
from tests.support.scenario import effects, write


class OrderPlaced(BaseModel):
    id: str


class Payments:
    def __init__(self):
        self.keys = []

    def capture(self, order_id, key):
        self.keys.append(key)
        if order_id == "unpaid":
            raise PermanentError("declined")


def make_store(url):
    app = Celery("store", set_as_current=False)
    app.conf.update(broker_url="memory://", bus_database_url=url, bus_retry_jitter=False, bus_retry_backoff=10)
    engine = create_engine(url)
    session = sessionmaker(engine)
    bus = Bus(app, session_factory=session)
    bus.event("order.placed", priority=Priority.HIGH)(OrderPlaced)
    bus.provide(Payments, Payments)
    really_sent = []
    bus.add_channel("sms", really_sent.append)

    @bus.subscriber(OrderPlaced)
    def confirm(event, ctx):
        write(ctx, f"confirmed {event.data.id}")
        ctx.session.commit()
        ctx.notify(to="+15550100", channel="sms", template="thanks", resource_id=event.data.id)

    @bus.subscriber("order.*")
    async def audit(event, ctx):
        await asyncio.sleep(0)
        await write(ctx, f"audited {event.name}")
        assert (await ctx.session.scalars(select(effects.c.what))).all()

    @bus.subscriber("flaky")
    def flaky(event, ctx):
        write(ctx, f"attempt {ctx.attempt}")
        ctx.session.commit()
        if ctx.attempt < 3:
            raise ConnectionError("provider is down")

    def reserve(ctx, order_id):
        write(ctx, f"reserved {order_id}")

    async def release(ctx, _):
        await write(ctx, "released")

    def pay(ctx, order_id):
        write(ctx, f"paid {order_id}")
        ctx.resolve(Payments).capture(order_id, ctx.idempotency_key)

    @bus.workflow
    def fulfil(run, order_id: str):
        run.step(reserve, order_id, compensate=release)
        run.step(pay, order_id)
        run.emit("parcel.due", {"id": order_id}, delay=timedelta(hours=1))

    @bus.job("0 1 * * *")
    def tally(ctx):
        ctx.emit("tallied", {"at": ctx.scheduled_for})
        return {"rows": sum(len(page) for page in ctx.pages(select(effects), size=2))}

    def written():
        with session() as reading:
            return reading.scalars(select(effects.c.what).order_by(effects.c.id)).all()

    return SimpleNamespace(**locals())
