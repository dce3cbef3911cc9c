"""A job in pages: each page commits by itself, and a crashed run resumes after the last that did."""

from datetime import timedelta

from sqlalchemy import exists, select

from app import bus
from app.models import Brand, Order, OrderLine, Product
from celerybus import JobContext, Priority
from tasks.deactivate_brands import deactivate_brands

STALE_AFTER = timedelta(days=180)


@bus.job("0 1 * * *", name="deactivate-stale-brands", priority=Priority.LOW)
def deactivate_stale_brands(ctx: JobContext) -> dict[str, int]:
    cutoff = ctx.scheduled_for.date() - STALE_AFTER  # not "now", so that a retry or a late run sees the same cutoff
    sold_lately = exists().where(
        Product.brand_id == Brand.id,
        OrderLine.product_id == Product.id,
        Order.id == OrderLine.order_id,
        Order.placed_on >= cutoff,
    )
    pages = ctx.pages(select(Brand.id).where(Brand.active, Brand.created_on < cutoff, ~sold_lately), size=500)
    for brand_ids in pages:
        deactivate_brands(ctx, brand_ids)
    return {"deactivated": pages.rows}
