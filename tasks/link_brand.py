"""A single step: the link and the event that tells of it commit together."""

from sqlalchemy import select

from app.events import ProductUpdated
from app.models import Brand, Product
from celerybus import Context


def link_brand(ctx: Context, product_id: str) -> None:
    product = ctx.session.get(Product, product_id)
    if product is None:
        ctx.log.info("Product %r is gone.", product_id)
        return
    brand_id = ctx.session.scalar(select(Brand.id).where(Brand.name == product.brand_name))
    if brand_id is None or brand_id == product.brand_id:
        return  # the guard: no change, no event
    product.brand_id = brand_id
    ctx.emit(ProductUpdated(id=product_id))
