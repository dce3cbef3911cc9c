"""A job that only emits: one event for each brand that is due."""

from sqlalchemy import select

from app import bus
from app.events import BrandReviewDue
from app.models import Brand
from celerybus import JobContext
from tasks.review_brand import REVIEW_PERIOD


@bus.job("0 2 * * *", name="find-due-brand-reviews")
def find_due_brand_reviews(ctx: JobContext) -> dict[str, int]:
    today = ctx.scheduled_for.date()
    pages = ctx.pages(select(Brand.id).where(Brand.active, Brand.reviewed_on <= today - REVIEW_PERIOD))
    for brand_ids in pages:
        ctx.emit_many(BrandReviewDue(id=brand_id, as_of=today) for brand_id in brand_ids)
    return {"due": pages.rows}
