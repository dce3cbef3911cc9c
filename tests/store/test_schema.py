"""Migrations, and databases of other versions."""

import pytest
from sqlalchemy import MetaData, create_engine, inspect, text

from celerybus import BusError
from celerybus.store import revisions, schema, tables
from celerybus.store.urls import database_url

_INDEXES = {
    "sqlite": "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name = :table",
    "postgresql": "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = :table",
}


def listening(bus):
    @bus.subscriber("order.*")
    def listen(event, ctx): ...


def structure(engine):
    """As the database itself reports it, with each partial index's condition."""
    inspector = inspect(engine)

    def plain(value):
        return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else str(value)

    def indexes(table):
        """Reflection would pass over those on expressions."""
        query = _INDEXES[engine.dialect.name]
        with engine.connect() as connection:
            return dict(connection.execute(text(query), {"table": table}).all())

    return {
        table: (
            {column["name"]: plain(column) for column in inspector.get_columns(table)},
            indexes(table),
            inspector.get_pk_constraint(table)["constrained_columns"],
        )
        for table in inspector.get_table_names()
        if table not in ("effects", schema.VERSION_TABLE)
    }


def test_the_migrations_make_exactly_the_tables(site, request):
    site.deploy(listening)
    url = f"{site.database_url}2" if site.is_sqlite else request.getfixturevalue("postgres").create_database()
    declared = create_engine(database_url(url))
    tables.metadata.create_all(declared)
    migrated = structure(site.engine)
    assert migrated == structure(declared)
    assert "WHERE" in migrated["bus_deliveries"][1]["bus_deliveries_key"]
    declared.dispose()


def test_the_listed_revisions_are_the_migrations():
    found = revisions.scripts().walk_revisions()
    assert tuple(reversed([script.revision for script in found])) == schema.REVISIONS


def test_migrating_again_changes_nothing(site):
    bus = site.deploy(listening)
    bus.emit("order.placed")
    bus.migrate()
    assert [site.count(table) for table in (tables.events, tables.handlers, tables.subscriptions)] == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection")
def test_a_database_of_a_newer_release_is_refused_untouched(site):
    site.deploy(lambda bus: None)
    with site.engine.begin() as connection:
        connection.execute(text("UPDATE bus_version SET version_num = '9999'"))

    def contents():
        found = MetaData()
        found.reflect(site.engine)
        return {name: site.rows(table.select()) for name, table in found.tables.items()}

    before = contents()
    bus = site.deploy(listening, migrate=False)
    with site.session() as session:
        for action in (bus.migrate, lambda: bus.emit("a.b"), lambda: bus.emit("a.b", session=session)):
            with pytest.raises(BusError, match="newer release"):
                action()
        session.commit()
    assert contents() == before


def test_on_postgresql_an_emit_before_migrate_says_so_and_leaves_the_transaction_usable(production):
    bus = production.deploy(listening, migrate=False)
    with production.session() as session:
        with pytest.raises(BusError, match="migrate"):
            bus.emit("order.placed", session=session)
        assert session.scalar(text("SELECT 1")) == 1
    bus.migrate()
    bus.emit("order.placed")
    assert production.count(tables.events) == 1


def test_a_migration_hook_runs_in_the_migrations_transaction(site):
    bus = site.deploy(listening, migrate=False)
    failures = [ZeroDivisionError()]

    @bus.on_migrate
    def make_ours(connection):
        connection.execute(text("CREATE TABLE ours AS SELECT name FROM bus_handlers"))
        if failures:
            raise failures.pop()

    with pytest.raises(ZeroDivisionError):
        bus.migrate()
    assert inspect(site.engine).get_table_names() == ["effects"]
    bus.migrate()
    assert site.rows(text("SELECT name FROM ours")) == [("listen",)]


def test_a_publication_can_name_the_rows_of_every_table(production):
    production.deploy(listening)
    unnamed = text(
        "SELECT relname FROM pg_class c WHERE relname = ANY(:names) AND relreplident != 'f' "
        "AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"
    )
    assert production.rows(unnamed.bindparams(names=list(tables.metadata.tables))) == []
