"""Brands, products, wishlists and conversations."""

from datetime import timedelta

import pytest
from sqlalchemy import update

from app import bus, emit
from app.events import BrandCreated, MessageSent, ProductUpdated, WishlistShared
from app.models import Brand, Message, Product, Wishlist
from tasks.share_wishlist import share_wishlist
from tests.shop.records import add, change, read


def test_a_new_brand_is_welcomed_once(shop):
    add(Brand(id="acme", name="Acme", email="acme@example.com"))
    emit(BrandCreated(id="acme"))
    emit(BrandCreated(id="acme"))
    shop.redeliver()

    assert [(each.to, shop.render(each).subject) for each in shop.sent()] == [("acme@example.com", "Welcome, Acme")]


def test_linking_a_brand_emits_the_update_once_more_and_no_further(shop, search):
    add(Brand(id="acme", name="Acme", email="acme@example.com"))
    change(update(Product).where(Product.id == "cup").values(brand_name="Acme"))
    emit(ProductUpdated(id="cup"))
    shop.redeliver()
    shop.advance(1, ticks=False)

    first, second = shop.emitted(ProductUpdated)
    assert second.causation_id == first.id
    assert read(Product.id, Product.brand_id) == {"cup": "acme", "pot": None}
    assert search.bodies("/indexes/products")[-1][0]["brand_id"] == "acme"


def test_a_product_of_no_known_brand_is_left_alone(shop):
    change(update(Product).values(brand_name="Nobody"))
    emit(ProductUpdated(id="cup"))
    shop.drain()

    assert len(shop.emitted()) == 1
    assert read(Product.id, Product.brand_id) == {"cup": None, "pot": None}


def test_a_shared_wishlist_reaches_each_friend_once_with_the_same_code(shop):
    add(Wishlist(id="w", owner_name="Ada"))
    for friend in ("bob@example.com", "eve@example.com", "bob@example.com"):
        bus.start(share_wishlist, "w", friend)
    assert shop.emitted() == []
    shop.redeliver()

    [code] = read(Wishlist.share_code)
    assert len(shop.emitted(WishlistShared)) == 3
    assert sorted(each.to for each in shop.sent()) == ["bob@example.com", "eve@example.com"]
    assert all(code in shop.render(each).text for each in shop.sent())
    assert code not in repr(bus.notifications())


def test_sharing_a_wishlist_that_is_gone_emits_nothing(shop):
    bus.start(share_wishlist, "deleted", "bob@example.com")
    shop.drain()

    assert ([run.status for run in shop.runs(share_wishlist)], shop.emitted()) == (["skipped"], [])


def test_a_conversation_sends_at_most_one_mail_in_15_minutes(shop):
    def write(text, conversation="tea"):
        add(Message(id=text, conversation_id=conversation, sender_name="Bob", recipient_email="a@b.example", text=text))
        emit(MessageSent(id=text))

    write("first")
    write("elsewhere", conversation="coffee")
    shop.advance(timedelta(minutes=14), ticks=False)
    write("too soon")
    shop.advance(timedelta(minutes=2), ticks=False)
    write("later")
    shop.redeliver()
    assert [each.data["text"] for each in shop.sent()] == ["first", "elsewhere", "later"]

    shop.advance(timedelta(minutes=16), ticks=False)
    for mailed in shop.sent():  # not even once the window is open again
        shop.redeliver(mailed.event_id)
    assert [each.data["text"] for each in shop.sent()] == ["first", "elsewhere", "later"]


@pytest.mark.parametrize("event", [BrandCreated, MessageSent, ProductUpdated])
def test_an_event_about_a_record_that_is_gone_is_only_logged(shop, caplog, event):
    caplog.set_level("INFO")
    emit(event(id="deleted"))
    shop.drain()

    assert "'deleted' is gone" in caplog.text
    assert shop.sent() == []
