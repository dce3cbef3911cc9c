"""Asks a brand to check its listings."""

from datetime import date, timedelta

from sqlalchemy import func, select

from app import bus
from app.models import Brand, Product
from celerybus import Context, Run, Skip

REVIEW_PERIOD = timedelta(days=90)


# The key stops a second run while one is unfinished; after that, the brand is no longer due.
@bus.workflow(key="brand_id")
def review_brand(run: Run, brand_id: str, as_of: date) -> None:
    run.step(record_review, brand_id, as_of)
    run.step(send_review, brand_id)


def record_review(ctx: Context, brand_id: str, as_of: date) -> None:
    brand = ctx.session.get(Brand, brand_id)
    if brand is None or brand.reviewed_on > as_of - REVIEW_PERIOD:
        raise Skip(f"brand {brand_id} is gone, or no longer due")
    brand.reviewed_on = as_of


def send_review(ctx: Context, brand_id: str) -> None:
    brand = ctx.session.get_one(Brand, brand_id)
    products = ctx.session.scalar(select(func.count()).where(Product.brand_id == brand_id))
    ctx.notify(
        to=brand.email,
        channel="email",
        template="brand-review",
        data={"name": brand.name, "products": products},
        resource_id=brand_id,
    )
