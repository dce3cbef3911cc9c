"""What each seller has to itself: its digest, and its turn at the ERP."""

from zoneinfo import ZoneInfo

import pytest

from app.db import Session
from app.models import Order, Seller
from app.sellers import choose_digest, stop_digest
from tests.shop.records import add


@pytest.mark.slow
def test_each_seller_gets_a_digest_at_its_own_hour_and_in_its_own_language(shop):
    add(Seller(id="other", payout_account="other"))
    add(Order(email="ada@example.com", country="GB", seller_id="seller"))
    zones = {"seller": "Europe/Zurich", "other": "Asia/Tokyo"}
    with Session.begin() as session:
        for seller, locale in {"seller": "de_CH", "other": "ja"}.items():
            choose_digest(session, seller, email=f"{seller}@example.com", locale=locale, hour=8, timezone=zones[seller])
    shop.advance("25h")

    for seller, subject, line in [
        ("seller", "Ihre Bestellungen heute", "Offene Bestellungen: 1"),
        ("other", "Your orders today", "Orders to fulfil: 0"),
    ]:
        digest = shop.sent(to=f"{seller}@example.com")[0]
        assert digest.created_at.astimezone(ZoneInfo(zones[seller])).hour == 8
        assert (shop.render(digest).subject, shop.render(digest).text.splitlines()[0]) == (subject, line)

    with Session.begin() as session:
        stop_digest(session, "seller")
    assert list(shop.schedules()) == ["digest:other"]
