"""A subscriber whose work emits its own event again. The guard in `link_brand` is what ends that."""

from app import bus
from app.events import ProductUpdated
from celerybus import Context, Event
from tasks.link_brand import link_brand


@bus.subscriber(ProductUpdated, key="id")
def link_product_to_brand(event: Event[ProductUpdated], ctx: Context) -> None:
    link_brand(ctx, event.data.id)
