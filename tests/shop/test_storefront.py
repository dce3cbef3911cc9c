"""Checkout across sellers, the cart's reminder, and returns."""

from datetime import timedelta

import pytest

from app import bus, emit
from app.db import Session
from app.events import OrderPlaced, ParcelReceived, ReturnWithdrawn
from app.models import Order, Product, Seller
from app.storefront import ask_for_return, complete_cart, create_cart
from tasks.check_out import check_out
from tasks.remind_of_cart import remind_of_cart
from tasks.take_back import take_back
from tests.shop.records import add, order, read
from tests.shop.test_fulfilment import FULL_STOCK, stock


def cart(pots=1):
    add(Seller(id="two", payout_account="second"))
    by_seller = {"seller": {"cup": 2}, "two": {"pot": pots}}
    with Session.begin() as session:
        return create_cart(session, email="ada@example.com", country="GB", by_seller=by_seller).id


def test_a_cart_becomes_an_order_for_each_seller_once_and_its_reminder_is_cancelled(shop, payments):
    cart_id = cart()
    shop.drain()
    response = complete_cart(cart_id)
    assert (response.status, response.body["total"], complete_cart(cart_id)) == (201, 2900, response)
    assert read(Order.seller_id, Order.status) == {"seller": "fulfilled", "two": "fulfilled"}

    shop.advance(timedelta(days=2), ticks=False)
    assert [body["amount"] for body in payments.bodies("/captures")] == [1000, 1900]
    assert [mail.template for mail in shop.sent()] == ["order-confirmation"] * 2
    assert [run.status for run in shop.runs(remind_of_cart)] == ["compensated"]


def test_one_sellers_shortage_undoes_the_others_order_and_the_cart_can_be_tried_again(shop, payments):
    cart_id = cart(pots=4)
    response = complete_cart(cart_id)
    assert (response.status, response.body) == (409, {"out_of_stock": "pot"})
    assert (stock(), read(Order.status), shop.emitted(OrderPlaced)) == (FULL_STOCK, ["cancelled"] * 2, [])
    assert len(payments.bodies("/captures")) == len(payments.bodies("/refunds"))

    with Session.begin() as session:
        session.get_one(Product, "pot").stock = 4
    assert (complete_cart(cart_id).status, stock()) == (201, {"cup": 8, "pot": 0})


def test_while_the_payment_provider_is_down_the_request_ends_and_workers_finish(shop, payments):
    payments.status = 503
    response = complete_cart(cart())
    assert response.status == 202
    payments.status = 200
    shop.advance(60, ticks=False)
    assert bus.result(check_out, response.body["run_id"]).total == 2900


def test_a_cart_that_is_left_gets_one_reminder(shop):
    cart()
    shop.advance(timedelta(days=2), ticks=False)
    [mail] = shop.sent(template="cart-reminder")
    assert shop.render(mail).text.split() == ["Still", "in", "your", "cart:", "-", "Cup", "<blue>", "-", "Teapot"]


@pytest.fixture
def returning(shop):
    order_id = order()
    shop.drain()
    with Session.begin() as session:
        return order_id, ask_for_return(session, order_id)


def test_a_return_is_refunded_when_its_parcel_comes(shop, payments, returning):
    order_id, run_id = returning
    shop.advance(timedelta(days=13), ticks=False)
    assert (read(Order.status), payments.bodies("/refunds")) == (["returning"], [])
    emit(ParcelReceived(order_id=order_id))
    shop.drain()
    assert (bus.result(take_back, run_id), stock(), len(payments.bodies("/refunds"))) == (2900, FULL_STOCK, 1)


@pytest.mark.parametrize(("is_withdrawn", "status"), [(False, "skipped"), (True, "compensated")])
def test_a_return_whose_parcel_never_comes_or_that_is_withdrawn_is_closed(
    shop, payments, returning, is_withdrawn, status
):
    shop.drain()
    if is_withdrawn:
        emit(ReturnWithdrawn(order_id=returning[0]))
    shop.advance(timedelta(days=15), ticks=False)
    assert [run.status for run in shop.runs(take_back)] == [status]
    assert (read(Order.status), payments.bodies("/refunds")) == (["fulfilled"], [])
