"""Every kind of work, end to end, on one worker and one beat."""

import asyncio
from datetime import timedelta

from pydantic import BaseModel
from sqlalchemy import select

from celerybus import PermanentError, Priority
from celerybus.store import tables
from tests.support.scenario import effects, note, write


class OrderPlaced(BaseModel):
    id: str


def shop(bus):
    bus.event("order.placed", priority=Priority.CRITICAL)(OrderPlaced)

    @bus.channel("sms")
    def send_sms(notification):
        note("sms", to=notification.to)
        return "provider-1"

    @bus.subscriber(OrderPlaced)
    def confirm(event, ctx):
        write(ctx, f"confirmed {event.data.id}")
        ctx.notify(to="+15550100", channel="sms", template="thanks", resource_id=event.data.id, once=True)
        ctx.start(fulfil, event.data.id)

    @bus.subscriber("order.*", key="id")
    def flaky(event, ctx):
        write(ctx, f"flaky {event.name}")
        if ctx.attempt < 3:
            raise ConnectionError

    @bus.subscriber("*")
    async def audit(event, ctx):
        await asyncio.sleep(0.01)
        await write(ctx, f"audited {event.name}")

    @bus.batch_subscriber(
        "order.fulfilled", size=10, wait=0.1, debounce=0.1, key="id", rate_limit="100/s", concurrency=2
    )
    def index(events, ctx):
        write(ctx, f"indexed {[event.data['id'] for event in events]}")

    def reserve(ctx, order_id) -> int:
        write(ctx, f"reserved {order_id}")
        return 7

    async def release(ctx, reservation):
        await write(ctx, f"released {reservation}")

    def pay(ctx, order_id):
        if order_id == "unpaid":
            raise PermanentError("declined")

    @bus.workflow(key="order_id", once=True)
    def fulfil(run, order_id: str):
        run.step(reserve, order_id, compensate=release)
        run.sleep(timedelta(milliseconds=50))
        run.step(pay, order_id)
        run.emit("order.fulfilled", {"id": order_id})

    @bus.job(every=0.2, max_runs=1)
    def tally(ctx):
        return {"rows": sum(len(page) for page in ctx.pages(select(effects), size=2))}


def test_orders_go_through_subscribers_sends_and_workflows_and_a_job_ticks(site, start_method):
    bus = site.deploy(shop)
    with site.session() as session, session.begin():
        bus.emit_many([OrderPlaced(id="paid"), OrderPlaced(id="unpaid")], session=session)
    worker = site.worker()
    site.settle()

    assert "DuplicateTaskNameWarning" not in worker.log
    assert sorted(site.effects()) == [
        "audited order.fulfilled",
        *["audited order.placed"] * 2,
        "confirmed paid",
        "confirmed unpaid",
        "flaky order.fulfilled",
        *["flaky order.placed"] * 2,
        "indexed ['paid']",
        "released 7",
        "reserved paid",
        "reserved unpaid",
    ]
    assert [(each.status, each.provider_id) for each in bus.notifications()] == [("sent", "provider-1")] * 2
    assert sorted(row.status for row in site.rows(select(tables.runs))) == ["compensated", "succeeded"]

    site.beat()
    summaries = select(tables.ticks.c.summary).where(tables.ticks.c.status == "succeeded")
    assert site.wait_until(lambda: site.rows(summaries)) == [('{"rows":12}',)]
    assert worker.stop() == 0
