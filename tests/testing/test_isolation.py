"""A test reaches the configured database by no route, and leaves nothing behind."""

import asyncio

import pytest
from celery import Celery
from sqlalchemy import NullPool, create_engine, event, exc, insert, inspect, select, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from celerybus import Bus, BusError
from celerybus.store.sql import clock
from celerybus.store.urls import database_url
from celerybus.testing import TestBus
from tests.support.scenario import effects, metadata, write
from tests.testing.store import OrderPlaced, Payments, make_store


def test_every_engine_of_the_application_is_diverted_and_then_restored(site):
    url = database_url(site.database_url)
    store = make_store(url)
    store.bus.migrate()
    metadata.create_all(store.engine)  # which leaves a connection to production in its pool
    with_options = store.engine.execution_options(logging_token="app")

    async def place_order():
        engine = create_async_engine(url.set(drivername="sqlite+aiosqlite" if site.is_sqlite else "postgresql+asyncpg"))
        async with AsyncSession(engine) as session, session.begin():
            await session.execute(insert(effects).values(what="async"))
            await store.bus.aemit("order.paid", session=session)

    with TestBus(store.bus) as testbus:
        metadata.create_all(testbus.engine)
        for engine in (with_options, store.engine, create_engine(url)):
            with Session(engine) as session, session.begin():
                session.execute(insert(effects).values(what="sync"))
                store.bus.emit("order.paid", session=session)
        asyncio.run(place_order())
        testbus.replace(Payments, "a fake")
        testbus.advance(1000, ticks=False)
        assert store.written() == ["sync"] * 3 + ["async"] + ["audited order.paid"] * 4

    assert site.effects() == store.written() == []
    assert site.rows(text("SELECT id FROM bus_events")) == []
    assert clock.offset == 0
    assert isinstance(store.bus.runtime.declared.services.resolve(Payments), Payments)
    with store.session.begin() as session:
        store.bus.emit("real", session=session)
    assert site.rows(text("SELECT name FROM bus_events")) == [("real",)]
    store.bus.runtime.close()
    store.engine.dispose()


def test_a_connection_from_before_the_test_is_refused(embedded):
    store = make_store(embedded.database_url)
    metadata.create_all(store.engine)
    with store.engine.begin() as early, TestBus(store.bus), pytest.raises(BusError, match="opened before `testbus`"):
        early.execute(insert(effects).values(what="leak"))
    assert embedded.effects() == []


def test_a_session_on_another_database_is_told_what_to_do(store):
    with TestBus(store.bus), Session(create_engine("sqlite://")) as session:
        session.execute(select(1))
        with pytest.raises(BusError, match=r"TestBus\(bus, connection\)"):
            store.bus.emit("a", session=session)


def test_the_pragmas_of_a_diverted_engine_still_hold(store):
    event.listen(store.engine, "connect", lambda driver, _: driver.execute("PRAGMA foreign_keys = ON"))
    with TestBus(store.bus), store.engine.connect() as connection:
        assert connection.scalar(text("PRAGMA foreign_keys")) == 1


@pytest.mark.parametrize("given", ["nothing", "url", "engine"])
def test_each_test_begins_afresh(store, postgres_url, given):
    engine = create_engine(postgres_url.set(drivername="postgresql+psycopg2"))
    for _ in range(2):
        with TestBus(store.bus, {"nothing": None, "url": postgres_url, "engine": engine}[given]) as testbus:
            metadata.create_all(testbus.engine)
            store.bus.emit(OrderPlaced(id="1"))
            testbus.drain()
            assert (len(testbus.emitted()), len(testbus.sent()), len(store.written())) == (1, 1, 2)
    assert inspect(engine).get_table_names() == []
    engine.dispose()


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_a_suite_rolls_back_all_that_handlers_did(request, tmp_path, backend):
    """The usual recipe: the suite's database is the configured one, and its sessionmaker is on the connection."""
    store = make_store(f"sqlite:///{tmp_path}/t.db" if backend == "sqlite" else request.getfixturevalue("postgres_url"))
    with store.engine.connect() as connection:
        transaction = connection.begin()
        store.session.configure(bind=connection, join_transaction_mode="create_savepoint")
        with TestBus(store.bus, connection) as testbus:
            metadata.create_all(connection)
            with store.session.begin() as session:
                store.bus.emit(OrderPlaced(id="1"), session=session)
            with store.engine.connect() as reader:
                with pytest.raises(exc.DBAPIError):
                    reader.execute(text("SELECT * FROM missing"))
                reader.execute(select(effects))
                testbus.drain()
            assert store.written() == ["confirmed 1", "audited order.placed"]
        transaction.rollback()
    assert inspect(store.engine).get_table_names() == []
    store.engine.dispose()


def test_a_connection_that_could_not_be_rolled_back_is_refused(store, postgres_url):
    engine = create_engine(postgres_url)
    with engine.connect() as connection:
        with pytest.raises(BusError, match="Begin the transaction"), TestBus(store.bus, connection):
            pass
        connection.execution_options(isolation_level="AUTOCOMMIT").begin()
        with pytest.raises(BusError, match="commits each statement"), TestBus(store.bus, connection):
            pass
    engine.dispose()


def test_a_crash_that_never_happens_fails_the_test(store):
    with pytest.raises(BusError, match="'pya' ran"), TestBus(store.bus) as testbus:
        testbus.crash_after("pya")


def test_draining_while_a_session_holds_the_lock_says_so(store):
    with TestBus(store.bus) as testbus, store.session() as session:
        store.bus.emit("a", session=session)
        with pytest.raises(BusError, match="Commit it first"):
            testbus.drain()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_bus_that_knows_its_database_only_by_its_session_factory_never_connects_to_it(is_async):
    nowhere = "postgresql+psycopg:///shop?host=/nonexistent"
    engine = create_async_engine(nowhere) if is_async else create_engine(nowhere)
    factory = async_sessionmaker(engine) if is_async else scoped_session(sessionmaker(engine))
    bus = Bus(Celery(set_as_current=False), session_factory=factory)
    bus.subscriber("a", name="a")(lambda event, ctx: write(ctx, "done"))
    for _ in range(2):
        with TestBus(bus) as testbus:
            metadata.create_all(testbus.engine)
            bus.emit("a")
            testbus.drain()
            with testbus.engine.connect() as connection:
                assert (connection if is_async else factory).scalars(select(effects.c.what)).all() == ["done"]


def test_on_postgresql_what_a_handler_sets_reaches_neither_the_next_nor_the_test(store, postgres_url):
    state = text("SELECT current_setting('search_path'), current_setting('app.tenant'), current_setting('jit')")
    seen = []

    @store.bus.subscriber("tenant.visited")
    def visit(event, ctx):
        seen.append(ctx.session.execute(state).one())
        ctx.session.execute(text("SET LOCAL search_path TO north; SET app.tenant = 'north'"))
        ctx.session.execute(text("SET TRANSACTION READ ONLY" if event.data["reads"] else "SELECT 1"))

    with create_engine(postgres_url, poolclass=NullPool).connect() as connection:
        connection.execute(text("SET app.tenant = 'test'"))
        before = connection.execute(state).one()
        with TestBus(store.bus, connection) as testbus:
            store.bus.emit_many([("tenant.visited", {"reads": reads}) for reads in (True, False, True)])
            testbus.drain()
        assert [*seen, connection.execute(state).one()] == [before] * 4
