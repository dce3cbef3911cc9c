"""A single step, in the transaction of whichever page calls it."""

from collections.abc import Sequence

from sqlalchemy import update

from app.models import Brand
from celerybus import Context


def deactivate_brands(ctx: Context, brand_ids: Sequence[str]) -> None:
    ctx.session.execute(update(Brand).where(Brand.id.in_(brand_ids)).values(active=False))
