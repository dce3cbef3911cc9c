"""The post-order pipeline. If a step fails for good, the steps before it are undone, last first."""

from sqlalchemy import update

from app import bus
from app.clients import Payments
from app.events import OrderFulfilled, OrderPaid, OrderRefunded
from app.models import Fulfilment, Order, Product
from celerybus import Context, PermanentError, Run, Skip

CARRIERS = {"US": "USPS", "CA": "Canada Post", "GB": "Royal Mail"}


class OutOfStock(PermanentError):
    def __init__(self, product_id: str) -> None:
        super().__init__(f"product {product_id} is out of stock")
        self.product_id = product_id


@bus.workflow(key="order_id", once=True)
def fulfil_order(run: Run, order_id: str) -> None:
    run.step(accept_order, order_id, compensate=cancel_order)
    run.step(reserve_stock, order_id, compensate=release_stock)
    # If the provider never says whether it charged the customer, a person decides.
    run.step(capture_payment, order_id, compensate=refund_payment, on_unknown="hold")
    run.step(create_fulfilment, order_id)
    run.emit(OrderFulfilled(id=order_id))


def accept_order(ctx: Context, order_id: str) -> str:
    order = ctx.session.get(Order, order_id)
    if order is None:
        raise Skip(f"order {order_id} is gone")
    if order.status != "placed":
        raise Skip(f"order {order_id} came from a checkout, which has seen to it")
    order.status = "accepted"
    return order_id


def cancel_order(ctx: Context, order_id: str) -> None:
    ctx.session.get_one(Order, order_id).status = "cancelled"


def reserve_stock(ctx: Context, order_id: str) -> dict[str, int]:
    # Lines come in the order of their products' ids, so two orders cannot deadlock.
    quantities = {line.product_id: line.quantity for line in ctx.session.get_one(Order, order_id).lines}
    for product_id, quantity in quantities.items():
        if _add_stock(ctx, product_id, -quantity) < 0:
            raise OutOfStock(product_id)  # which rolls back every line
    return quantities


def release_stock(ctx: Context, quantities: dict[str, int]) -> None:
    for product_id, quantity in quantities.items():
        _add_stock(ctx, product_id, quantity)


def _add_stock(ctx: Context, product_id: str, quantity: int) -> int:
    change = update(Product).where(Product.id == product_id).values(stock=Product.stock + quantity)
    return ctx.session.scalars(change.returning(Product.stock)).one()


def capture_payment(ctx: Context, order_id: str) -> OrderPaid:
    order = ctx.session.get_one(Order, order_id)
    payment_id = ctx.resolve(Payments).capture(order_id, order.total, idempotency_key=ctx.idempotency_key)
    order.status, order.payment_id = "paid", payment_id
    paid = OrderPaid(order_id=order_id, payment_id=payment_id)
    ctx.emit(paid)  # with this step, since the money has moved whatever comes next
    return paid


def refund_payment(ctx: Context, paid: OrderPaid) -> None:
    ctx.resolve(Payments).refund(paid.payment_id, idempotency_key=ctx.idempotency_key)
    ctx.session.get_one(Order, paid.order_id).payment_id = None
    ctx.emit(OrderRefunded(order_id=paid.order_id, payment_id=paid.payment_id))


def create_fulfilment(ctx: Context, order_id: str) -> None:
    order = ctx.session.get_one(Order, order_id)
    if order.country not in CARRIERS:
        raise PermanentError(f"no carrier delivers to {order.country}")
    ctx.session.add(Fulfilment(order_id=order_id, carrier=CARRIERS[order.country]))
    order.status = "fulfilled"
