"""`ctx.session` after the application's own sessionmaker."""

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session, sessionmaker

from celerybus import BusError, database_url
from celerybus.store import tables
from tests.subscribers.scripts import play, scripted
from tests.support.scenario import effects, make_bus, note


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __table__ = effects


class Audited(Session):
    pass


def with_audit(bus):
    """The usual way to raise domain events: from a flush listener."""
    scripted(bus)
    bus.on_migrate(lambda connection: connection.execute(text(CHILDREN)))
    Audited.bus = bus

    @bus.subscriber("orm.sync")
    def add(event, ctx):
        note("session", info=ctx.session.info)
        ctx.session.add(Effect(what="added"))

    @bus.subscriber("orm.async")
    async def add_async(event, ctx):
        note("session", info=ctx.session.info)
        ctx.session.add(Effect(what="added"))

    @bus.subscriber("orphan", max_retries=0)
    def orphan(event, ctx):
        ctx.emit("out.orphaned")
        ctx.session.execute(text("INSERT INTO children VALUES (-1)"))
        ctx.session.commit()


CHILDREN = "CREATE TABLE IF NOT EXISTS children (parent int REFERENCES effects (id) DEFERRABLE INITIALLY DEFERRED)"


@event.listens_for(Audited, "before_flush")
def _announce(session, *_):
    Audited.bus.emit("out.with_session", session=session)
    Audited.bus.emit("out.without_session")


def _sync_maker(url):
    engine = create_engine(database_url(url))
    if engine.dialect.name == "sqlite":  # SQLAlchemy's own recipe for real transactions

        @event.listens_for(engine, "connect")
        def connect(driver, _record):
            driver.isolation_level = None
            driver.execute("PRAGMA foreign_keys = ON")

        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return sessionmaker(engine, class_=Audited, info={"tenant": "acme"})


def _async_maker(url):
    url = database_url(url)
    driver = "sqlite+aiosqlite" if url.drivername == "sqlite" else "postgresql+asyncpg"
    engine = create_async_engine(url.set(drivername=driver))
    return async_sessionmaker(engine, sync_session_class=Audited, info={"tenant": "acme"})


def from_sync_maker(bus):
    with_audit(bus)


def from_async_maker(bus):
    with_audit(bus)


from_sync_maker.session_factory = _sync_maker
from_async_maker.session_factory = _async_maker


@pytest.fixture(scope="module", params=[from_sync_maker, from_async_maker])
def running(shared_site, request):
    shared_site.deploy(request.param, bus_max_retries=1)
    shared_site.has_foreign_keys = not shared_site.is_sqlite or request.param is from_sync_maker
    worker = shared_site.worker(concurrency=1)
    yield shared_site
    worker.stop()


def emitted(site):
    return sorted(row.name for row in site.rows(tables.events.select()) if row.name.startswith("out."))


@pytest.mark.parametrize("form", ["sync", "async"])
def test_the_makers_options_and_listeners_apply_and_pending_objects_are_committed(site, form):
    site.bus.emit(f"orm.{form}")
    site.settle()
    assert (site.outcomes(), site.effects()) == (["done"], ["added"])
    assert site.notes("session")[0]["info"] == {"tenant": "acme"}
    assert emitted(site) == ["out.with_session", "out.without_session"]
    assert all(row.causation_id for row in site.rows(tables.events.select()) if row.name.startswith("out."))


@pytest.mark.parametrize("form", ["sync", "awaited"])
def test_a_commit_on_such_a_session_still_waits_for_the_delivery(site, form):
    script = "read, write a, emit b, commit, savepoint, cte c, undo, connection.write d, commit, fail-once"
    assert play(site, form, script) == ("retrying done", "abd")
    assert play(site, form, "emit e, fail") == ("retrying done failed", "abd")


def test_a_deferred_constraint_fails_the_attempt_and_commits_nothing(site):
    if not site.has_foreign_keys:
        pytest.skip("SQLite checks foreign keys only on an engine whose listener turns them on")
    site.bus.emit("orphan")
    site.settle()
    assert (site.outcomes(), emitted(site), site.rows(text("SELECT * FROM children"))) == (["failed"], [], [])
    assert "foreign key" in site.attempts()[0].detail.lower()
    assert play(site, "sync", "write a") == ("failed done", "a")


def test_a_maker_gives_the_url_if_none_is_set_and_is_refused_on_another_database(tmp_path):
    def bus_with(factory, url):
        def scenario(bus): ...

        scenario.session_factory = lambda _: factory
        return make_bus(scenario, {"bus_database_url": url}).runtime

    maker = sessionmaker(create_engine(f"sqlite:///{tmp_path}/theirs.db"))
    assert bus_with(maker, None).database.url.database.endswith("theirs.db")
    for factory, complaint in ((maker, "another database"), (Session, "takes a sessionmaker")):
        with pytest.raises(BusError, match=complaint):
            bus_with(factory, f"sqlite:///{tmp_path}/ours.db").sessions.open()
