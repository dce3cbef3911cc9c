"""A slow and limited service: it retries alone, and no customer waits for it."""

from app import bus
from app.clients import Erp
from app.events import OrderPlaced
from app.models import Order
from celerybus import Context, Event, Priority


@bus.subscriber(OrderPlaced, priority=Priority.LOW, rate_limit="10/s")
def sync_order_to_erp(event: Event[OrderPlaced], ctx: Context) -> None:
    order = ctx.session.get(Order, event.data.id)
    if order is None:
        ctx.log.info("Order %r is gone.", event.data.id)
        return
    ctx.resolve(Erp).save_order(order, idempotency_key=ctx.idempotency_key)
