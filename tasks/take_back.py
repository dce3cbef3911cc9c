"""A return. It waits two weeks for its parcel, and holds no process meanwhile."""

from datetime import timedelta

from app import bus
from app.events import OrderPaid, ParcelReceived, ReturnWithdrawn
from app.models import Order
from celerybus import Context, Run, Skip
from tasks.fulfil_order import refund_payment, release_stock

TIME_TO_SEND = timedelta(days=14)


@bus.workflow(key="order_id", once="succeeded", cancel_on={ReturnWithdrawn: "order_id"})
def take_back(run: Run, order_id: str) -> int:
    """Returns the amount that was refunded."""
    paid = run.step(open_return, order_id, compensate=close_return)
    if run.wait_for(ParcelReceived, match={"order_id": order_id}, timeout=TIME_TO_SEND) is None:
        raise Skip("the parcel never came")
    return run.step(refund_and_restock, paid, on_unknown="hold")


def open_return(ctx: Context, order_id: str) -> OrderPaid:
    order = ctx.session.get(Order, order_id)
    if order is None or order.status != "fulfilled" or order.payment_id is None:
        raise Skip(f"order {order_id} has nothing to return")
    order.status = "returning"
    return OrderPaid(order_id=order_id, payment_id=order.payment_id)


def close_return(ctx: Context, paid: OrderPaid) -> None:
    order = ctx.session.get_one(Order, paid.order_id)
    if order.status == "returning":  # a withdrawal that came during the refund is too late
        order.status = "fulfilled"


def refund_and_restock(ctx: Context, paid: OrderPaid) -> int:
    refund_payment(ctx, paid)
    order = ctx.session.get_one(Order, paid.order_id)
    release_stock(ctx, {line.product_id: line.quantity for line in order.lines})
    order.status = "returned"
    return order.total
