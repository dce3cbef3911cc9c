"""Turns each event of the daily job into a run, which succeeds or fails on its own."""

from app import bus
from app.events import BrandReviewDue
from celerybus import Context, Event
from tasks.review_brand import review_brand


@bus.subscriber(BrandReviewDue)
def start_brand_review(event: Event[BrandReviewDue], ctx: Context) -> None:
    ctx.start(review_brand, event.data.id, event.data.as_of)
