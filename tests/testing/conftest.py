from contextlib import ExitStack

import pytest
from sqlalchemy import create_engine

from celerybus.store.urls import database_url
from celerybus.testing import TestBus
from tests.support.scenario import metadata
from tests.testing.store import make_store


@pytest.fixture
def store(tmp_path):
    yield make_store(f"sqlite:///{tmp_path}/production.db")
    assert not (tmp_path / "production.db").exists()


@pytest.fixture(scope="session")
def postgres_url(postgres):
    """One database for all these tests, since none of them may leave anything in it."""
    return database_url(postgres.create_database())


@pytest.fixture(params=["temporary", "in SQLite's transaction", "in PostgreSQL's transaction"])
def testbus(request, store):
    with ExitStack() as stack:
        connection = None
        if request.param != "temporary":
            engine = create_engine(
                "sqlite://" if "SQLite" in request.param else request.getfixturevalue("postgres_url")
            )
            stack.callback(engine.dispose)
            connection = stack.enter_context(engine.connect())
            stack.callback(connection.begin().rollback)
        made = stack.enter_context(TestBus(store.bus, connection))
        metadata.create_all(made.engine)
        yield made
