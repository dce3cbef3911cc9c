"""One confirmation for each order, however often it is emitted."""

from app import bus
from app.events import OrderPlaced
from app.models import Order
from celerybus import Context, Event


@bus.subscriber(OrderPlaced)
def send_order_confirmation(event: Event[OrderPlaced], ctx: Context) -> None:
    order = ctx.session.get(Order, event.data.id)
    if order is None:
        ctx.log.info("Order %r is gone.", event.data.id)
        return
    lines = [{"title": line.product.title, "quantity": line.quantity, "amount": line.amount} for line in order.lines]
    ctx.notify(
        to=order.email,
        channel="email",
        template="order-confirmation",
        data={"order_id": order.id, "lines": lines, "total": order.total},
        resource_id=order.id,
        once=True,
    )
