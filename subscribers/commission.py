"""Four events that could race over one order: the key runs them one at a time, in the order of their emits."""

from app import bus
from app.events import OrderEdited, OrderPaid, OrderRefunded, OrderReturned
from celerybus import Context, Event
from tasks.rebuild_commission import rebuild_commission


@bus.subscriber([OrderPaid, OrderEdited, OrderReturned, OrderRefunded], key="order_id")
def refresh_commission(event: Event[OrderPaid | OrderEdited | OrderReturned | OrderRefunded], ctx: Context) -> None:
    rebuild_commission(ctx, event.data.order_id)
