import pytest
from sqlalchemy import select

from celerybus.store import tables


@pytest.fixture
def bus(site):
    return site.deploy(lambda bus: None)


@pytest.fixture
def stored(site):
    """The names of the committed events, each of which must also wait in the outbox."""

    def names():
        found = [row.name for row in site.rows(select(tables.events).order_by(tables.events.c.seq))]
        assert site.count(tables.outbox) == len(found)
        return found

    return names
