"""Daily payouts: one run for each order, so that one refused transfer holds up no other."""

from sqlalchemy import select

from app import bus
from app.models import Order
from celerybus import JobContext
from tasks.pay_seller import pay_seller


@bus.job("0 3 * * *", name="pay-sellers")
def pay_sellers(ctx: JobContext) -> dict[str, int]:
    pages = ctx.pages(select(Order.id).where(Order.status == "fulfilled", Order.transfer_id.is_(None)))
    for order_ids in pages:
        for order_id in order_ids:
            ctx.start(pay_seller, order_id)
    return {"orders": pages.rows}
