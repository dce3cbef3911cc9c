"""The shop under the plugin's `testbus`, with its real clients talking to local servers."""

import pytest

from app.clients import Erp, Payments, Search
from app.db import Session
from app.models import Product, Seller
from demo.providers import ProviderServer


@pytest.fixture
def erp():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def payments():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def search():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def shop(testbus, erp, payments, search):
    """The `testbus` of a shop with one seller and two products."""
    testbus.replace(Erp, Erp(erp.url))
    testbus.replace(Payments, Payments(payments.url))
    testbus.replace(Search, Search(search.url))
    with Session.begin() as session:
        session.add(Seller(id="seller", payout_account="account", commission_percent=10))
        session.add(Product(id="cup", title="Cup <blue>", price=500, stock=10))
        session.add(Product(id="pot", title="Teapot", price=1900, stock=3))
    return testbus
