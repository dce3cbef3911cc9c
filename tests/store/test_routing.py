"""Whichever engine a handler's session is routed to, its writes to the bus's database commit with the delivery."""

import asyncio
from contextlib import closing

import pytest
from sqlalchemy import create_engine, exc, insert, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from celerybus import BusError
from tests.support.scenario import effects

WRITE = insert(effects).values(what="written")


class Routing(Session):
    def get_bind(self, mapper=None, *, bind=None, **_):
        return bind or self.info["engine"]


def routing(bus): ...


routing.session_factory = lambda url: sessionmaker(class_=Routing)


def routed(runtime, engine, async_engine=None):
    transactions = runtime.handler_transactions()
    transaction = transactions.begin_async(async_engine, None) if async_engine else transactions.begin()
    transaction.session.info["engine"] = engine
    return closing(transaction)


def write_every_way(site, runtime, engine, async_engine=None):
    before = site.effects()
    for commits in (False, True):
        with routed(runtime, engine, async_engine) as transaction:
            transaction.session.execute(WRITE)
            transaction.session.execute(
                WRITE, bind_arguments={"bind": engine.execution_options(isolation_level="AUTOCOMMIT")}
            )
            transaction.session.connection(bind_arguments={"bind": engine}).execute(WRITE)
            transaction.session.commit()
            if commits:
                transaction.commit(lambda connection: None)
        assert site.effects() == before + ["written"] * 3 * commits


def test_another_engine_on_the_database_joins_the_handlers_transaction(site):
    runtime = site.deploy(routing).runtime
    write_every_way(site, runtime, site.engine)

    async def in_async_handler():
        driver = "sqlite+aiosqlite" if site.is_sqlite else "postgresql+asyncpg"
        theirs, ours = create_async_engine(site.engine.url.set(drivername=driver)), runtime.database.async_engine(1)
        await greenlet_spawn(write_every_way, site, runtime, theirs.sync_engine, ours)
        await asyncio.gather(theirs.dispose(), ours.dispose())

    asyncio.run(in_async_handler())


@pytest.fixture
def north(production):
    with production.engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA north; CREATE TABLE north.effects (id serial, what text)")
    return lambda: production.rows(text("SELECT what FROM north.effects"))


def test_an_engine_that_translates_schemas_still_does(production, north):
    runtime = production.deploy(routing).runtime
    with routed(runtime, production.engine.execution_options(schema_translate_map={None: "north"})) as transaction:
        transaction.session.execute(WRITE)
        transaction.session.execute(WRITE.values(what="plain"), bind_arguments={"bind": transaction.engine})
        transaction.session.execute(WRITE)
        transaction.commit(lambda connection: connection.execute(WRITE.values(what="mark")))
    assert (north(), production.effects()) == ([("written",)] * 2, ["plain", "mark"])


def test_an_engine_with_other_settings_may_only_read(production, north):
    runtime = production.deploy(routing).runtime
    engine = create_engine(production.engine.url, connect_args={"options": "-csearch_path=north"})
    with routed(runtime, engine) as transaction:
        assert transaction.session.scalar(text("SELECT current_schema()")) == "north"
        with pytest.raises(BusError, match="could not commit with the delivery"):
            transaction.session.execute(WRITE)
        with pytest.raises(exc.DBAPIError, match="read-only"):
            transaction.session.execute(text("WITH a AS (INSERT INTO effects DEFAULT VALUES) SELECT 1"))
        assert not transaction.met_an_outage
    assert (north(), engine.pool.checkedout()) == ([], 0)
    engine.dispose()


def test_an_engine_on_another_database_is_left_alone(site):
    with routed(site.deploy(routing).runtime, create_engine("sqlite://")) as transaction:
        transaction.session.execute(text("CREATE TABLE elsewhere (a)"))
        assert transaction.connection is None
