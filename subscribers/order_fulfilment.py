"""Work that needs order and undo is one workflow, started by one subscriber."""

from app import bus
from app.events import OrderPlaced
from celerybus import Context, Event
from tasks.fulfil_order import fulfil_order


@bus.subscriber(OrderPlaced)
def start_fulfilment(event: Event[OrderPlaced], ctx: Context) -> None:
    ctx.start(fulfil_order, event.data.id)
