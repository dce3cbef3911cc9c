import pytest

from tests.dashboard.browser import chromium
from tests.dashboard.shop import shop, trade, wait_for_trouble
from tests.dashboard.visitor import Visitor


@pytest.fixture(scope="module")
def traded(shared_site):
    """The ids of the shop's events, once a real worker has done with them all that it can."""
    ids = trade(shared_site.deploy(shop))
    shared_site.worker()
    wait_for_trouble(shared_site)
    return ids


@pytest.fixture
def visitor(shared_site, traded):
    return Visitor(shared_site.bus)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running
