"""An event exists exactly when its transaction commits."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import create_engine, event, insert, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from celerybus import BusError
from celerybus.store import tables
from tests.support.scenario import effects

WRITE = insert(effects).values(what="written")


@contextmanager
def engine_on(url, **options):
    engine = create_engine(url, **options)
    yield engine
    engine.dispose()


def urls(site, sqlite, *postgresql):
    return [site.engine.url.set(drivername=name) for name in ([sqlite] if site.is_sqlite else postgresql)]


def test_commit_keeps_an_event_and_rollback_takes_it_back_with_any_session_and_driver(site, bus, stored):
    expected = []
    for url in urls(site, "sqlite", "postgresql+psycopg", "postgresql+psycopg2"):
        with engine_on(url) as engine:
            scoped = scoped_session(sessionmaker(engine))
            for session in (Session(engine), scoped, engine.connect(), Session(binds={effects: engine})):
                savepoint = session.begin_nested()  # the first statement, for which pysqlite begins nothing
                bus.emit("outer.undone", session=session)
                savepoint.commit()
                session.rollback()
                bus.emit_many([("plainly.undone", {"id": 1})], session=session)
                session.rollback()
                bus.emit("kept", {"id": "100% :a"}, session=session, delay=1, metadata={"a": 1})
                savepoint = session.begin_nested()
                bus.emit("inner.undone", session=session)
                savepoint.rollback()
                assert stored() == expected
                session.commit()
                session.close()
                expected.append("kept")
                assert stored() == expected


def test_the_same_holds_for_async_sessions_and_drivers(site, bus, stored):
    async def use(url):
        engine = create_async_engine(url)
        scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
        for session in (AsyncSession(engine), scoped, await engine.connect()):
            async with session.begin_nested():
                await bus.aemit("outer.undone", session=session)
            await session.rollback()
            first = await bus.aemit("kept", session=session, idempotency_key=f"{url.drivername}{type(session)}")
            assert await bus.aemit("kept", session=session, idempotency_key=f"{url.drivername}{type(session)}") == first
            savepoint = await session.begin_nested()
            await bus.aemit_many([("inner.undone", {})], session=session)
            await savepoint.rollback()
            with pytest.raises(BusError, match=r"await bus\.aemit"):
                bus.emit("wrong.form", session=session)
            await session.commit()
            await session.close()
        await bus.aemit("alone")
        await engine.dispose()

    drivers = urls(site, "sqlite+aiosqlite", "postgresql+psycopg", "postgresql+asyncpg")
    for url in drivers:
        asyncio.run(use(url))
    assert stored() == ["kept", "kept", "kept", "alone"] * len(drivers)


def test_without_a_transaction_an_event_is_committed_when_emit_returns(site, bus, stored):
    bus.emit("alone")
    with engine_on(site.engine.url, isolation_level="AUTOCOMMIT") as engine, Session(engine) as session:
        bus.emit("autocommit", {"id": 1}, session=session)
        assert stored() == ["alone", "autocommit"]


def test_on_sqlite_the_first_emit_makes_the_tables_inside_the_callers_write_transaction(embedded):
    bus = embedded.deploy(lambda bus: None, migrate=False)
    with embedded.session() as session:
        for end in (session.rollback, session.commit):
            session.execute(WRITE)
            bus.emit("first", session=session)
            bus.emit("second", session=session)
            end()
    assert (embedded.effects(), embedded.count(tables.events)) == (["written"], 2)


def test_on_sqlite_first_emits_may_race_to_make_the_tables(embedded):
    buses = [embedded.deploy(lambda bus: None, migrate=False) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda bus: bus.emit("first"), buses))) == embedded.count(tables.events) == 4


def test_a_session_on_another_database_is_refused(site, bus, stored, postgres):
    for url in ("sqlite://", f"sqlite:///{site.folder}/other.db", postgres.url.replace("postgres@", "postgres:pw9@")):
        with engine_on(url) as engine, Session(engine) as session, pytest.raises(BusError, match="another") as error:
            bus.emit("lost", session=session)
        assert "pw9" not in str(error.value)
    for session, complaint in ((Session(), "not bound"), (site.engine, "not Engine"), (sessionmaker(), "not sessionm")):
        with pytest.raises(BusError, match=complaint):
            bus.emit("lost", session=session)
    with site.session() as session, pytest.raises(BusError, match="plain form"):
        asyncio.run(bus.aemit("lost", session=session))
    assert stored() == []


def test_another_route_to_the_same_database_is_taken(site, bus, stored):
    (site.folder / "link").symlink_to(site.folder)
    url = f"sqlite:///{site.folder}/link/shop.db" if site.is_sqlite else site.engine.url.set(host="localhost")
    with engine_on(url) as engine, engine.begin() as connection:
        bus.emit("routed", session=connection)
    assert stored() == ["routed"]


def test_a_session_with_several_databases_uses_the_buss_and_leaves_the_others_alone(site, bus, stored):
    with engine_on(f"sqlite:///{site.folder}/other.db") as other:
        checkouts = []
        event.listen(other, "checkout", lambda *_: checkouts.append(1))
        for _ in range(3):
            with Session(other, binds={tables.ticks: other, effects: site.engine}) as session, session.begin():
                bus.emit("bound", session=session)
    assert stored() == ["bound"] * 3
    assert len(checkouts) <= 1


def test_a_repeated_key_returns_the_first_id_and_leaves_the_transaction_usable(site, bus, stored):
    with site.session() as session:
        undone = bus.emit("paid", session=session, idempotency_key=7)
        session.rollback()
        first = bus.emit("paid", {"id": "a"}, idempotency_key=7)
        assert bus.emit("paid", {"id": "b"}, session=session, idempotency_key="7") == first != undone
        session.execute(WRITE)
        session.commit()
    assert bus.emit("paid", idempotency_key=7) == first
    assert bus.emit("refunded", idempotency_key=7) != first
    assert (stored(), site.effects(), site.count(tables.references)) == (["paid", "refunded"], ["written"], 1)


def test_emits_that_race_with_one_key_all_get_one_event(site, bus, stored):
    together = threading.Barrier(4)

    def emit(number):
        together.wait()
        with site.session() as session, session.begin():
            return bus.emit("paid", idempotency_key=number // 4, session=session if number % 2 else None)

    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(emit, range(20)))
    assert [len(set(ids[start : start + 4])) for start in range(0, 20, 4)] == [1] * 5
    assert stored() == ["paid"] * 5


@pytest.mark.parametrize("isolation", [None, "AUTOCOMMIT"])
def test_emit_many_stores_none_if_the_database_refuses_the_last(site, bus, stored, isolation):
    refusal = "CREATE UNIQUE INDEX only_one ON bus_outbox (name) WHERE name = 'single'"
    many = [("fine", {"id": number}) for number in range(2500)]
    with engine_on(site.engine.url, isolation_level=isolation) as engine:
        with engine.begin() as connection:
            connection.execute(text(refusal))
        with Session(engine) as session:
            with pytest.raises(Exception, match=r"(?i)unique"):
                bus.emit_many([*many, ("single", {}), ("single", {})], session=session if isolation else None)
            assert stored() == []
            ids = bus.emit_many(iter(many), session=session if isolation else None)
    assert [row.id for row in site.rows(tables.events.select().order_by(tables.events.c.seq))] == ids
    assert bus.emit_many([]) == []
