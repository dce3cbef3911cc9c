"""PostgreSQL as hosts and applications set it up: schemas, roles, timeouts, publications and other migrations."""

import asyncio
import logging
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import pytest
from alembic import op
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import NullPool, create_engine, insert, inspect, text
from sqlalchemy.ext.asyncio import create_async_engine

from celerybus import BusError, database_url, include_object
from celerybus.store import pruning, revisions, schema, tables
from celerybus.store.sql import clock
from harness import PgBouncer
from tests.conftest import server
from tests.support.scenario import effects, make_bus, metadata, note, write

WHERE = text("SELECT schemaname FROM pg_tables WHERE tablename = 'bus_events' ORDER BY 1")


def shop(bus):
    @bus.subscriber("order.placed")
    def placed(event, ctx):
        write(ctx, "sync")
        ctx.emit("order.noted")

    @bus.subscriber("order.noted")
    async def noted(event, ctx):
        await write(ctx, "async")

    @bus.job(every=1)
    def tick(ctx):
        note("tick")

    @bus.workflow
    def fulfil(run, order_id: str): ...

    bus.fulfil = fulfil
    bus.add_channel("sms", print)


def administer(site, script):
    with site.engine.connect().execution_options(isolation_level="AUTOCOMMIT", no_parameters=True) as connection:
        connection.exec_driver_sql(script.replace("THIS", site.engine.url.database))


@pytest.fixture
def role(production):
    name = f"role_{uuid.uuid4().hex[:8]}"
    administer(production, f"CREATE ROLE {name} LOGIN")
    return name


def bus_on(url, **conf):
    return make_bus(shop, {"bus_database_url": url, "broker_url": "memory://", **conf})


@pytest.mark.slow
def test_a_worker_runs_on_a_managed_host_in_a_schema_of_its_own(production, role, monkeypatch):
    site = production
    settings = {
        "statement_timeout": "'500ms'",
        "lock_timeout": "1",
        "idle_session_timeout": "'300ms'",
        "idle_in_transaction_session_timeout": "'2s'",
        "default_transaction_isolation": "'repeatable read'",
        "DateStyle": "'SQL, DMY'",
        "TimeZone": "'Asia/Kolkata'",
    }
    metadata.create_all(site.engine)
    administer(site, ";".join(f"ALTER ROLE {role} SET {name} = {value}" for name, value in settings.items()))
    administer(site, f'CREATE SCHEMA "The Bus" AUTHORIZATION {role}; REVOKE TEMP ON DATABASE THIS FROM PUBLIC')
    administer(site, f"GRANT ALL ON effects, effects_id_seq TO {role}; CREATE PUBLICATION everything FOR ALL TABLES")
    url = site.database_url.replace("postgres@", f"{role}@")
    bus = site.deploy(shop, migrate=False, bus_database_url=url, bus_schema="The Bus", bus_max_retries=0)

    @bus.on_migrate
    def slowly(connection):
        assert connection.scalar(text("SELECT current_schema() FROM pg_sleep(0.6)")) == "public"

    bus.migrate()
    worker, beat = site.worker(concurrency=1), site.beat()
    for number in (1, 2, 3):
        bus.emit("order.placed")
        site.wait_until(lambda number=number: len(site.effects()) == 2 * number)
        time.sleep(0.35)  # the server ends every idle connection
    site.wait_for_notes("tick")
    assert (site.rows(WHERE), "alembic" in worker.log) == ([("The Bus",)], False)

    beat.stop(), worker.stop()
    monkeypatch.setattr(clock, "offset", 100.0)
    assert sum(number for _, number in pruning.prune(bus.runtime.database, 1)) >= 6
    without_identity = text(
        "SELECT relname FROM pg_class WHERE relkind = 'r' AND relnamespace = '\"The Bus\"'::regnamespace "
        "AND relreplident != 'f' AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)"
    )
    assert site.rows(without_identity) == []


def test_a_role_that_may_not_change_tables_is_enough_once_they_are_current(production, role):
    production.deploy(lambda bus: None, bus_schema="bus")
    administer(production, f"GRANT USAGE ON SCHEMA bus TO {role}")
    administer(production, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA bus TO {role}")
    administer(production, f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA bus TO {role}")
    bus = production.deploy(shop, bus_database_url=production.database_url.replace("postgres@", f"{role}@"))
    bus.emit("order.placed")
    assert production.rows(text("SELECT name FROM bus.bus_events")) == [("order.placed",)]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "psycopg_async", "asyncpg"])
@pytest.mark.parametrize("autocommit", [False, True])
def test_a_callers_role_and_search_path_neither_break_the_bus_nor_are_changed(production, role, driver, autocommit):
    site = production
    site.deploy(shop, bus_schema="100%'s")
    bus = site.deploy(shop, migrate=False)
    administer(site, f"CREATE SCHEMA north AUTHORIZATION {role}")
    state = text("SELECT current_user, current_schema(), current_setting('DateStyle')")
    how = "SET" if autocommit else "SET LOCAL"

    def use(connection):
        for setting in (f"ROLE {role}", "search_path TO north", "DateStyle TO German"):
            connection.execute(text(f"{how} {setting}"))
        connection.execution_options(schema_translate_map={None: "north"})
        bus.emit("plain", session=connection)
        assert bus.emit("keyed", idempotency_key="k", session=connection) == bus.emit(
            "keyed", idempotency_key="k", session=connection
        )
        bus.start(bus.fulfil, "1", session=connection)
        bus.notify(to="+15550100", channel="sms", template="thanks", session=connection)
        assert len(bus.notifications(to="+15550100", session=connection)) == 1
        assert connection.execute(state).one() == (role, "north", "German, DMY")
        connection.commit()

    async def use_async(engine):
        async with engine.connect() as connection:
            await connection.run_sync(use)
        await engine.dispose()

    url = site.engine.url.set(drivername=f"postgresql+{driver}")
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    if "async" in driver:
        asyncio.run(use_async(create_async_engine(url, **options)))
    else:
        with create_engine(url, **options).connect() as connection:
            use(connection)
        connection.engine.dispose()
    assert site.rows(text('SELECT name FROM "100%\'s".bus_events ORDER BY seq')) == [("plain",), ("keyed",)]


def test_a_second_application_never_adopts_the_first_ones_tables(production):
    production.deploy(shop)
    administer(production, "CREATE SCHEMA blog")
    url = f"{production.database_url}?options=-csearch_path%3Dblog,public"
    bus = production.deploy(shop, migrate=False, bus_database_url=url)
    with production.session() as session:
        for action in (bus.migrate, lambda: bus.emit("a.b"), lambda: bus.emit("a.b", session=session)):
            with pytest.raises(BusError, match=r"'blog'.*'public'"):
                action()
    production.deploy(shop, bus_schema="blog").emit("a.b")
    assert (production.rows(WHERE), production.count(tables.events)) == ([("blog",), ("public",)], 0)


@pytest.mark.parametrize(
    ("query", "name", "pooled"),
    [
        ("schema=MyApp", "MyApp", False),
        ("schema=my%20shop&options=-cwork_mem%3D7MB", "my shop", False),
        ("pgbouncer=true&schema=public", "public", True),
        ("pgbouncer=true&schema=shop", "shop", True),
    ],
)
def test_a_urls_schema_is_that_of_the_tables_and_of_handlers(production, postgres, query, name, pooled):
    with server(PgBouncer, postgres) if pooled else nullcontext() as pooler:
        url = f"{pooler.url_for(production.database_url) if pooled else production.database_url}?{query}"
        with closing(bus_on(url).runtime) as runtime:
            runtime.record()
            for _ in range(2):
                with closing(runtime.handler_transactions().begin()) as transaction:
                    assert transaction.session.scalar(text("SELECT current_schema()")) == name
                    assert (transaction.session.scalar(text("SHOW work_mem")) == "7MB") == ("options" in query)
        if not pooled or name == "public":
            with create_engine(database_url(url), poolclass=NullPool).connect() as connection:
                assert connection.scalar(text("SELECT current_schema()")) == name
    assert production.rows(WHERE) == [(name,)]


def at_first_version(site):
    """The tables as the first release made them."""
    with site.engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        with Operations.context(context):
            revisions.scripts().get_revision("0001").module.upgrade()
        context.stamp(revisions.scripts(), "0001")


def test_a_migration_gives_way_to_transactions_that_hold_the_tables(production):
    site = production
    at_first_version(site)
    bus = site.deploy(shop, migrate=False)
    stop = threading.Event()

    def work(*names):
        while not stop.is_set():
            with site.engine.begin() as connection:
                for name in names:
                    connection.execute(text(f"DELETE FROM {name}"))

    waits = text("SELECT 1 FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'")
    with ThreadPoolExecutor() as threads, site.engine.connect() as slow:
        try:
            slow.execute(text("DELETE FROM bus_events"))
            workers = [threads.submit(work, *["bus_events", "bus_processes", "bus_attempts"][::way]) for way in (1, -1)]
            migration = threads.submit(bus.migrate)
            site.wait_until(lambda: site.rows(waits))
            assert site.rows(text("SELECT count(*) FROM bus_events")) == [(0,)]  # though the migration is not done
            slow.execute(text("DELETE FROM bus_processes; DELETE FROM bus_attempts"))
            slow.commit()
            migration.result(60)
        finally:
            stop.set()
            slow.rollback()
        assert [each.result() for each in workers] == [None, None]
    assert site.rows(text("SELECT * FROM bus_version")) == [(schema.REVISIONS[-1],)]


@pytest.mark.parametrize("since", [None, "0001"])
def test_the_printed_sql_makes_or_upgrades_the_tables(site, since):
    if since:
        at_first_version(site)
    bus = site.deploy(shop, migrate=False)
    script = schema.upgrade_sql(bus.runtime.database, since)
    if site.is_sqlite:
        with closing(sqlite3.connect(site.engine.url.database)) as connection:
            connection.executescript(script)
    else:
        administer(site, script)
    assert site.rows(text("SELECT * FROM bus_version")) == [(schema.REVISIONS[-1],)]
    bus.migrate()
    bus.emit("order.placed")
    with pytest.raises(BusError, match="not a version"):
        schema.upgrade_sql(bus.runtime.database, "7")


@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection")
def test_an_applications_own_revision_can_migrate_the_bus_and_autogenerate_leaves_it_alone(site, caplog):
    bus = site.deploy(shop, migrate=False)
    bus.on_migrate(lambda connection: connection.execute(text("INSERT INTO ours VALUES (1)")))
    with site.engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"include_object": include_object})
        with Operations.context(context), caplog.at_level(logging.INFO):
            op.execute(insert(effects).values(what="before"))
            op.execute("CREATE TABLE ours (a int)")
            bus.migrate()
            op.execute(insert(effects).values(what="after"))
        assert caplog.messages == []
        assert [(change, table.name) for change, table in compare_metadata(context, metadata)] == [
            ("remove_table", "ours")
        ]
    assert site.effects() == ["before", "after"]
    assert "bus_events" in inspect(site.engine).get_table_names()


def test_an_old_sqlite_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(BusError, match=r"3\.35 or later.*3\.34\.1"):
        bus_on(f"sqlite:///{tmp_path}/shop.db").migrate()
