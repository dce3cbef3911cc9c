"""The three daily jobs."""

from datetime import UTC, date, datetime, timedelta

from sqlalchemy import update

from app.events import BrandReviewDue
from app.models import Brand, Order, Product
from schedules import deactivate_stale_brands
from tasks.pay_seller import transfer_payout
from tests.shop.records import add, change, order, read

LONG_AGO = date(2020, 1, 1)


def brand(name, **more):
    return Brand(id=name, name=name, email=f"{name}@example.com", **more)


def test_only_old_brands_that_sold_nothing_lately_are_deactivated(shop):
    add(brand("new"), *(brand(name, created_on=LONG_AGO) for name in ("selling", "sold-once", "never-sold")))
    change(update(Product).where(Product.id == "cup").values(brand_id="selling"))
    change(update(Product).where(Product.id == "pot").values(brand_id="sold-once"))
    order({"cup": 1})
    change(update(Order).where(Order.id == order({"pot": 1})).values(placed_on=LONG_AGO))

    assert shop.run_job("deactivate-stale-brands") == {"deactivated": 2}
    assert shop.run_job("deactivate-stale-brands") == {"deactivated": 0}
    assert read(Brand.id, Brand.active) == {"new": True, "selling": True, "sold-once": False, "never-sold": False}


def test_deactivation_keeps_its_finished_pages_through_a_failure_and_skips_no_brand(shop, monkeypatch):
    add(*(brand(f"b{n}", created_on=LONG_AGO) for n in range(1200)))
    real, pages = deactivate_stale_brands.deactivate_brands, []

    def failing_on_the_second_page(ctx, brand_ids):
        real(ctx, brand_ids)
        pages.append(len(brand_ids))
        if len(pages) == 2:
            raise ConnectionError

    monkeypatch.setattr(deactivate_stale_brands, "deactivate_brands", failing_on_the_second_page)
    shop.run_job("deactivate-stale-brands", raise_errors=False)
    shop.advance(5, ticks=False)

    assert pages == [500, 500, 500, 200]
    assert read(Brand.active) == [False] * 1200


def test_stale_brands_are_deactivated_at_one_in_the_morning_utc(shop):
    one = datetime.combine(shop.now.date() + timedelta(days=2), datetime.min.time(), UTC) + timedelta(hours=1)
    shop.advance(one - timedelta(minutes=5) - shop.now, ticks=False)
    add(brand("stale", created_on=LONG_AGO))

    shop.advance(timedelta(minutes=3))
    assert read(Brand.active) == [True]
    shop.advance(timedelta(minutes=3))
    assert read(Brand.active) == [False]


def test_each_brand_that_is_due_gets_one_review(shop):
    add(brand("due", reviewed_on=LONG_AGO), brand("fresh"), brand("closed", reviewed_on=LONG_AGO, active=False))
    change(update(Product).values(brand_id="due"))

    assert shop.run_job("find-due-brand-reviews") == {"due": 1}
    shop.redeliver()
    assert shop.run_job("find-due-brand-reviews") == {"due": 0}

    assert [event.data.id for event in shop.emitted(BrandReviewDue)] == ["due"]
    [review] = shop.sent()
    assert review.to == "due@example.com"
    assert "Products listed under due: 2." in shop.render(review).text


def test_each_fulfilled_order_is_paid_out_once_less_commission(shop, payments):
    large, small, _undeliverable = order(), order({"cup": 1}), order(country="AQ")
    shop.drain(raise_errors=False)

    assert shop.run_job("pay-sellers") == {"orders": 2}
    assert shop.run_job("pay-sellers") == {"orders": 0}
    assert {each["order_id"]: each["amount"] for each in payments.bodies("/transfers")} == {large: 2610, small: 450}


def test_a_crash_after_a_transfer_and_then_another_tick_make_no_second_transfer(shop, payments):
    order()
    shop.drain()
    shop.crash_after(transfer_payout, committed=False)
    shop.run_job("pay-sellers")
    assert read(Order.transfer_id) == [None]
    shop.run_job("pay-sellers")

    assert [request.path for request in payments.requests].count("/transfers") == 2
    assert len(payments.bodies("/transfers")) == 1
    assert read(Order.transfer_id) == ["id-2"]


def test_a_refused_transfer_is_tried_again_by_the_next_tick(shop, payments):
    order()
    shop.drain()
    payments.status = 402
    shop.run_job("pay-sellers", raise_errors=False)
    payments.status = 200
    shop.run_job("pay-sellers")

    assert [run.status for run in shop.runs("pay_seller")] == ["compensated", "succeeded"]
    assert len(payments.bodies("/transfers")) == 1
