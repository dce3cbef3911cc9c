"""The post-order pipeline, and the commission that follows an order about."""

import pytest
from sqlalchemy import update

from app import emit
from app.events import OrderEdited, OrderFulfilled, OrderPlaced, OrderReturned
from app.models import CommissionLine, Fulfilment, Order, OrderLine, Product
from tasks.fulfil_order import capture_payment, fulfil_order
from tests.shop.records import change, order, read

FULL_STOCK = {"cup": 10, "pot": 3}


def stock():
    return read(Product.id, Product.stock)


def commission():
    return read(CommissionLine.product_id, CommissionLine.amount)


def test_an_order_is_reserved_paid_and_fulfilled_once_however_often_it_comes(shop, payments):
    order_id = order()
    shop.drain()
    emit(OrderPlaced(id=order_id))
    shop.redeliver()

    assert stock() == {"cup": 8, "pot": 2}
    assert payments.bodies("/captures") == [{"order_id": order_id, "amount": 2900}]
    assert read(Fulfilment.order_id, Fulfilment.carrier) == {order_id: "Royal Mail"}
    assert [event.data.id for event in shop.emitted(OrderFulfilled)] == [order_id]


def test_a_failed_fulfilment_refunds_the_payment_and_releases_the_stock(shop, payments):
    order(country="AQ")
    [failure] = shop.redeliver(raise_errors=False)

    assert "no carrier delivers to AQ" in str(failure.error)
    assert [request.path for request in payments.requests] == ["/captures", "/refunds"]
    assert payments.bodies("/refunds") == [{"payment_id": "id-1"}]
    assert (stock(), read(Order.status), commission()) == (FULL_STOCK, ["cancelled"], {})
    assert [event.name for event in shop.emitted()] == ["order.placed", "order.paid", "order.refunded"]


def test_a_declined_payment_releases_the_stock(shop, payments):
    payments.status = 402
    order()
    shop.drain(raise_errors=False)

    assert (stock(), read(Order.status), len(payments.requests)) == (FULL_STOCK, ["cancelled"], 1)


def test_one_line_out_of_stock_reserves_nothing_and_charges_nothing(shop, payments):
    order({"cup": 1, "pot": 4})
    shop.drain(raise_errors=False)

    assert (stock(), read(Order.status), payments.requests) == (FULL_STOCK, ["cancelled"], [])


@pytest.mark.slow
def test_a_payment_whose_outcome_stays_unknown_is_held_with_its_stock(shop, payments):
    payments.status = 504
    order()
    shop.advance(4 * 86_400, ticks=False, raise_errors=False)

    assert [run.status for run in shop.runs(fulfil_order)] == ["held"]
    assert (stock(), read(Order.status)) == ({"cup": 8, "pot": 2}, ["accepted"])
    assert len({request.idempotency_key for request in payments.requests}) == 1


@pytest.mark.parametrize(("committed", "calls"), [(False, 2), (True, 1)])
def test_a_crash_after_the_capture_charges_once(shop, payments, committed, calls):
    order()
    shop.crash_after(capture_payment, committed=committed)
    shop.drain()
    assert read(Fulfilment.order_id) == []
    shop.drain()

    assert (len(payments.requests), len(payments.accepted)) == (calls, 1)
    assert (stock(), read(Order.status)) == ({"cup": 8, "pot": 2}, ["fulfilled"])


def test_commission_follows_a_payment_an_edit_and_a_return(shop):
    order_id = order()
    shop.drain()
    assert commission() == {"cup": 100, "pot": 190}

    change(update(OrderLine).where(OrderLine.product_id == "cup").values(quantity=5))
    emit(OrderEdited(order_id=order_id, product_id="cup"))
    shop.drain()
    assert commission() == {"cup": 250, "pot": 190}

    change(update(OrderLine).where(OrderLine.product_id == "pot").values(quantity=0))
    emit(OrderReturned(order_id=order_id, product_id="pot"))
    shop.redeliver()
    assert commission() == {"cup": 250}


def test_a_retrying_rebuild_holds_back_only_its_own_order(shop, monkeypatch):
    seen = []

    def rebuild(ctx, order_id):
        seen.append(order_id)
        if len(seen) == 1:
            raise ConnectionError

    monkeypatch.setattr("subscribers.commission.rebuild_commission", rebuild)
    emit(OrderEdited(order_id="first", product_id="cup"))
    emit(OrderReturned(order_id="first", product_id="cup"))
    emit(OrderEdited(order_id="second", product_id="cup"))
    shop.advance(5, ticks=False, raise_errors=False)

    assert seen == ["first", "second", "first", "first"]
