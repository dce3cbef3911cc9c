"""Batches: one query and one request for many events."""

from collections.abc import Sequence

from app import bus
from app.events import OrderPlaced, ProductCreated, ProductUpdated
from app.models import Order, Product
from celerybus import Context, Event
from tasks.index_records import index_records


# The key keeps a record out of two batches at once, where the older reading could arrive last.
@bus.batch_subscriber([OrderPlaced, ProductCreated, ProductUpdated], size=200, wait=0.2, key="id")
def update_search_index(events: Sequence[Event[OrderPlaced | ProductCreated | ProductUpdated]], ctx: Context) -> None:
    payloads = [event.data for event in events]
    index_records(ctx, Order, {each.id for each in payloads if isinstance(each, OrderPlaced)})
    index_records(ctx, Product, {each.id for each in payloads if not isinstance(each, OrderPlaced)})
