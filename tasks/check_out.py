"""Checkout, which a request waits for. A cart becomes one order for each of its sellers: all of them, or none."""

from pydantic import BaseModel

from app import bus
from app.events import CartOrdered, OrderPlaced
from app.models import Cart, Order, OrderLine
from celerybus import Context, PermanentError, Run
from tasks.fulfil_order import cancel_order, fulfil_order


class Purchase(BaseModel):
    order_ids: list[str]
    total: int


# A second click gets the first one's purchase. After a declined card, the cart can be tried again.
@bus.workflow(key="cart_id", once="succeeded")
def check_out(run: Run, cart_id: str) -> Purchase:
    seller_ids = run.step(close_cart, cart_id, compensate=lambda ctx, _: reopen_cart(ctx, cart_id))
    order_ids = run.map(buy_from, seller_ids, concurrency=4, cart_id=cart_id)
    run.emit(CartOrdered(id=cart_id))
    return run.step(sum_up, order_ids)


# Sellers take turns, so a rush on one's goods does not keep the others' customers waiting.
@bus.workflow(partition="seller_id")
def buy_from(run: Run, seller_id: str, cart_id: str) -> str:
    order_id = run.step(create_order, cart_id, seller_id, compensate=cancel_order)
    fulfil_order(run, order_id)
    run.emit(OrderPlaced(id=order_id))  # only once every seller's part has succeeded
    return order_id


def close_cart(ctx: Context, cart_id: str) -> list[str]:
    cart = ctx.session.get(Cart, cart_id, with_for_update=True)
    if cart is None or not cart.is_open or not cart.lines:
        raise PermanentError(f"cart {cart_id} is empty, closed or gone")
    cart.is_open = False
    return sorted({line.seller_id for line in cart.lines})


def reopen_cart(ctx: Context, cart_id: str) -> None:
    ctx.session.get_one(Cart, cart_id).is_open = True


def create_order(ctx: Context, cart_id: str, seller_id: str) -> str:
    cart = ctx.session.get_one(Cart, cart_id)
    lines = [
        OrderLine(product_id=line.product_id, quantity=line.quantity, unit_price=line.product.price)
        for line in cart.lines
        if line.seller_id == seller_id
    ]
    order = Order(email=cart.email, country=cart.country, seller_id=seller_id, lines=lines)
    ctx.session.add(order)
    ctx.session.flush()
    return order.id


def sum_up(ctx: Context, order_ids: list[str]) -> Purchase:
    return Purchase(order_ids=order_ids, total=sum(ctx.session.get_one(Order, each).total for each in order_ids))
