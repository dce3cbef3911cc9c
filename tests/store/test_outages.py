"""A handler's lost connection is free only if the database as a whole was in trouble."""

import os
import signal
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import create_engine, exc, text
from sqlalchemy.orm import sessionmaker

from celerybus import database_url
from celerybus.store.backends.postgresql import terminating
from harness import Postgres
from harness.proxy import Proxy
from tests.conftest import server

WRITE = text("INSERT INTO effects (what) VALUES ('written')")


@pytest.fixture(scope="module")
def own_postgres():
    with server(Postgres) as running:
        yield running


@pytest.fixture
def proxy(own_postgres):
    with Proxy(own_postgres.port) as running:
        yield running


@pytest.fixture
def site(own_postgres, proxy, make_site):
    site = make_site(own_postgres.create_database(), "memory://")
    site.conf["bus_database_url"] = proxy.url_for(site.database_url)
    return site


def is_outage(site, befall):
    with closing(site.deploy(lambda bus: None).runtime.handler_transactions().begin()) as transaction:
        transaction.session.execute(WRITE)
        befall(transaction)
        with pytest.raises(exc.OperationalError):
            transaction.session.execute(WRITE)
        return transaction.met_an_outage


def test_a_proxys_cut_is_charged_but_the_heartbeats_is_not(site, proxy):
    assert not is_outage(site, lambda transaction: proxy.cut())
    assert is_outage(site, lambda transaction: transaction.cut())


def test_a_transaction_that_its_own_process_ends_after_a_silence_is_not_charged(site, monkeypatch):
    monkeypatch.setattr(terminating.own, "id", 7)

    def end_all(transaction):
        with site.engine.begin() as connection:
            terminating.end_transactions(connection, 7)
        site.wait_until(lambda: not site.rows(text("SELECT 1 FROM pg_locks WHERE relation = 'effects'::regclass")))

    assert is_outage(site, end_all)


def test_a_server_that_is_down_or_has_restarted_is_an_outage(site, own_postgres):
    assert is_outage(site, lambda transaction: own_postgres.stop())
    own_postgres.start()
    assert is_outage(site, lambda transaction: (own_postgres.stop(), own_postgres.start()))


def test_the_crash_of_another_backend_is_an_outage_though_the_server_is_back(site, own_postgres):
    def crash(transaction):
        with closing(psycopg.connect(site.database_url)) as other:
            os.kill(other.info.backend_pid, signal.SIGKILL)
        site.wait_until(lambda: "reinitializing" in own_postgres.process.log and own_postgres.is_ready())

    assert is_outage(site, crash)


def test_a_database_that_is_read_only_as_a_whole_is_an_outage(site):
    runtime = site.deploy(lambda bus: None).runtime
    with site.engine.begin() as connection:
        connection.exec_driver_sql(f"ALTER DATABASE {site.engine.url.database} SET default_transaction_read_only = on")
    runtime.database.close()
    with closing(runtime.handler_transactions().begin()) as transaction:
        with pytest.raises(exc.DBAPIError, match="read-only"):
            transaction.commit(lambda connection: connection.execute(WRITE))
        assert transaction.met_an_outage


def test_an_applications_pool_that_has_run_out_is_no_outage(site):
    def scenario(bus): ...

    engine = create_engine(database_url(site.conf["bus_database_url"]), pool_size=1, max_overflow=0, pool_timeout=0.01)
    scenario.session_factory = lambda url: sessionmaker(engine)
    with closing(site.deploy(scenario).runtime.handler_transactions().begin()) as transaction, engine.connect():
        with pytest.raises(exc.TimeoutError):
            transaction.session.execute(WRITE)
        assert not transaction.met_an_outage
    engine.dispose()


def test_a_handler_waits_for_a_server_that_has_no_connection_to_spare_and_is_then_charged(site, monkeypatch):
    def allow(connections):
        with site.engine.begin() as connection:
            connection.exec_driver_sql(f"ALTER ROLE crowd CONNECTION LIMIT {connections}")

    with site.engine.begin() as connection:
        connection.exec_driver_sql("CREATE ROLE crowd LOGIN CONNECTION LIMIT 0")
    url = site.database_url.replace("postgres@", "crowd@")
    transactions = site.deploy(lambda bus: None, migrate=False, bus_database_url=url).runtime.handler_transactions()
    with closing(transactions.begin()) as transaction, monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: None)
        with pytest.raises(exc.OperationalError, match="too many connections"):
            transaction.session.scalar(text("SELECT 1"))
        assert not transaction.met_an_outage
    with closing(transactions.begin()) as transaction, monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: allow(1))
        assert transaction.session.scalar(text("SELECT 1")) == 1
