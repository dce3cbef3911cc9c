"""A single step. It rebuilds from the order as it is now, so a repeat changes nothing."""

from sqlalchemy import delete

from app.models import CommissionLine, Order
from celerybus import Context


def rebuild_commission(ctx: Context, order_id: str) -> None:
    order = ctx.session.get(Order, order_id)
    if order is None:
        ctx.log.info("Order %r is gone.", order_id)
        return
    ctx.session.execute(delete(CommissionLine).where(CommissionLine.order_id == order_id))
    if order.payment_id is not None:
        ctx.session.add_all(
            CommissionLine(order_id=order_id, product_id=line.product_id, amount=order.commission_on(line))
            for line in order.lines
            if line.quantity
        )
