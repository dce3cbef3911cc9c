"""Welcomes each new brand, once."""

from app import bus
from app.events import BrandCreated
from app.models import Brand
from celerybus import Context, Event


@bus.subscriber(BrandCreated)
def welcome_brand(event: Event[BrandCreated], ctx: Context) -> None:
    brand = ctx.session.get(Brand, event.data.id)
    if brand is None:
        ctx.log.info("Brand %r is gone.", event.data.id)
        return
    ctx.notify(
        to=brand.email,
        channel="email",
        template="brand-welcome",
        data={"name": brand.name},
        resource_id=brand.id,
        once=True,
    )
