"""One worker for each module, which runs the module's `scenario`."""

import pytest
from sqlalchemy import delete

from celerybus.store import tables
from tests.support.scenario import effects


@pytest.fixture(scope="module")
def running(shared_site, request):
    shared_site.deploy(request.module.scenario, bus_max_retries=1)
    shared_site.worker(concurrency=1)
    return shared_site


@pytest.fixture
def site(running):
    """With no trace of the module's earlier tests."""
    with running.engine.begin() as connection:
        for table in (effects, tables.outbox, tables.deliveries, tables.attempts, tables.packs, tables.events):
            connection.execute(delete(table))
    (running.folder / "notes").unlink(missing_ok=True)
    return running
