"""The reminder is a run, so that an order can cancel it."""

from app import bus
from app.events import CartCreated
from celerybus import Context, Event
from tasks.remind_of_cart import remind_of_cart


@bus.subscriber(CartCreated)
def start_cart_reminder(event: Event[CartCreated], ctx: Context) -> None:
    ctx.start(remind_of_cart, event.data.id)
