"""The confirmation, the ERP and the search index: three concerns of one event."""

import logging

import pytest

from app import emit
from app.clients import Erp, Payments, Search
from app.commerce import import_catalogue, place_order
from app.db import Session
from app.events import OrderPlaced, ProductCreated
from app.models import Order, Product
from celerybus import PermanentError, Priority
from tests.shop.records import order, read


def test_an_order_emitted_twice_and_delivered_twice_gets_one_confirmation(shop):
    order_id = order()
    emit("order.placed", {"id": order_id})
    shop.redeliver()

    [confirmation] = shop.sent(to="ada@example.com")
    mail = shop.render(confirmation)
    assert order_id in mail.subject
    assert "2 x Cup <blue>: $10.00\n1 x Teapot: $19.00\n\nTotal: $29.00" in mail.text
    assert "Cup &lt;blue&gt;" in mail.html
    assert [event.priority for event in shop.emitted(OrderPlaced)] == [Priority.CRITICAL] * 2


def test_an_order_that_is_rolled_back_is_never_heard_of(shop, erp):
    with Session() as session:
        place_order(session, email="ada@example.com", country="GB", seller_id="seller", basket={"cup": 1})
        session.rollback()
    shop.advance(1, ticks=False)

    assert (shop.emitted(), shop.sent(), erp.requests) == ([], [], [])


def test_the_erp_retries_alone_and_books_the_order_once(shop, erp):
    erp.status = 503
    order_id = order()
    failures = shop.advance(5, ticks=False, raise_errors=False)

    assert {failure.name for failure in failures} == {"sync_order_to_erp"}
    assert len(shop.sent()) == 1
    assert read(Order.status) == ["fulfilled"]

    erp.status = 200
    shop.advance(60, ticks=False)
    shop.redeliver()
    booked = {"email": "ada@example.com", "total": 2900, "quantities": {"cup": 2, "pot": 1}}
    assert erp.bodies(f"/orders/{order_id}") == [booked]
    assert [request.status for request in erp.requests] == [503] * len(failures) + [200, 200]
    assert len({request.idempotency_key for request in erp.requests}) == 1


def test_an_order_that_the_erp_rejects_is_not_retried(shop, erp):
    erp.status = 422
    order()
    with pytest.raises(PermanentError, match="ERP answered 422"):
        shop.advance(3600, ticks=False)
    assert len(erp.requests) == 1


def test_the_erp_gets_at_most_ten_calls_a_second(shop, erp):
    seen_at = []
    real = Erp(erp.url)

    class Watched:
        def save_order(self, order, *, idempotency_key):
            seen_at.append(shop.now.timestamp())
            real.save_order(order, idempotency_key=idempotency_key)

    shop.replace(Erp, Watched())
    order_id = order()
    for _ in range(24):
        emit(OrderPlaced(id=order_id))
    began = shop.now.timestamp()
    shop.advance(5, ticks=False)

    assert len(erp.requests) == 25
    assert seen_at[10] - began >= 1
    assert seen_at[20] - began >= 2


def test_an_import_is_indexed_in_batches_and_an_order_goes_first(shop, search):
    with Session.begin() as session:
        import_catalogue(session, [Product(id=f"p{n}", title=f"Teapot {n}", price=n) for n in range(450)])
    order_id = order()
    shop.advance(1, ticks=False)

    assert search.requests[0].body == [{"id": order_id, "email": "ada@example.com", "country": "GB"}]
    batches = search.bodies("/indexes/products")
    assert len(batches) == 3
    index = {document["id"]: document for batch in batches for document in batch}
    assert len(index) == 450
    assert index["p7"] == {"id": "p7", "title": "Teapot 7", "price": 7, "brand_id": None}

    search.accepted.clear()
    shop.redeliver()
    shop.advance(1, ticks=False)
    assert {document["id"]: document for batch in search.bodies("/indexes/products") for document in batch} == index


def test_a_record_that_is_gone_is_logged_and_nothing_else_happens(shop, erp, search, payments, caplog):
    caplog.set_level(logging.INFO)
    emit(OrderPlaced(id="deleted"))
    emit(ProductCreated(id="deleted"))
    shop.advance(1, ticks=False)

    told = {record.name for record in caplog.records if "'deleted' is gone" in record.getMessage()}
    assert told == {"subscribers.order_confirmation", "subscribers.erp_sync", "subscribers.search_index"}
    assert [run.status for run in shop.runs("fulfil_order")] == ["skipped"]
    assert (shop.sent(), erp.requests, search.requests, payments.requests) == ([], [], [], [])


def test_without_providers_an_order_is_confirmed_and_waits_for_its_payment(shop, payments):
    for client in (Erp, Payments, Search):
        shop.replace(client, client(None))
    order()
    shop.advance(3600, ticks=False)
    assert (len(shop.sent()), read(Order.status)) == (1, ["accepted"])

    shop.replace(Payments, Payments(payments.url))
    shop.advance(300, ticks=False)
    assert read(Order.status) == ["fulfilled"]
