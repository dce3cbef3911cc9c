"""On SQLite, a handler's connection is its own: in what it sets there, and in the errors that it brings on itself."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from celerybus.transactions.handler import Unit
from sqlalchemy import exc, text
from sqlalchemy.util import greenlet_spawn

from celerybus.store.backends.sqlite import connections as sqlite

WRITE = text("INSERT INTO effects (what) VALUES ('written')")


@pytest.fixture(params=["sync", "async"])
def in_units(request, embedded, monkeypatch):
    """Calls a function with a maker of units: on the event loop, for async ones."""
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 0.05)
    runtime = embedded.deploy(lambda bus: None).runtime

    async def on_loop(body):
        engine = runtime.database.async_engine(1)
        try:
            await greenlet_spawn(body, lambda: closing(Unit(runtime.sessions, engine)))
        finally:
            await engine.dispose()

    if request.param == "sync":
        return lambda body: body(lambda: closing(Unit(runtime.sessions)))
    return lambda body: asyncio.run(on_loop(body))


def test_pragmas_attachments_and_temporary_tables_neither_stop_the_mark_nor_reach_the_next_handler(embedded, in_units):
    state = text(
        "SELECT (SELECT * FROM pragma_query_only), (SELECT * FROM pragma_recursive_triggers), "
        "(SELECT count(*) FROM pragma_database_list WHERE name = 'other'), (SELECT count(*) FROM sqlite_temp_master)"
    )
    leavings = [
        "PRAGMA query_only = ON",
        "PRAGMA recursive_triggers(1)",
        "ATTACH ':memory:' AS other",
        "CREATE TEMP TABLE scratch (a)",
        "CREATE TABLE temp.scratch (a)",
    ]

    def body(new_unit):
        for sql in leavings:
            with new_unit() as unit:
                unit.session.execute(text(sql))
                unit.commit(lambda connection: connection.execute(WRITE))
            with new_unit() as unit:
                assert unit.session.execute(state).one() == (0, 0, 0, 0)

    in_units(body)
    assert len(embedded.effects()) == len(leavings)


@pytest.mark.parametrize(
    "statements",
    [
        ["PRAGMA query_only = ON", WRITE.text],
        ["ATTACH '/no/such/folder/other.db' AS other"],
        ["PRAGMA max_page_count = 1", "INSERT INTO effects (what) VALUES (zeroblob(1000000))"],
    ],
)
def test_an_error_that_a_handler_brings_on_itself_is_no_outage(in_units, statements):
    def body(new_unit):
        with new_unit() as unit:
            with pytest.raises(exc.OperationalError):
                list(map(unit.session.execute, map(text, statements)))
            assert not unit.broken

    in_units(body)


@pytest.mark.parametrize("is_own", [True, False])
def test_a_lock_is_an_outage_unless_it_went_with_the_handler(embedded, in_units, is_own):
    def body(new_unit):
        with new_unit() as unit, closing(sqlite3.connect(embedded.engine.url.database)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(exc.OperationalError, match="locked"):
                unit.session.execute(WRITE)
            if is_own:
                other.rollback()
            assert unit.broken != is_own

    in_units(body)


def test_when_sqlite_rolls_back_what_a_handler_had_committed_the_rest_cannot_commit(embedded, in_units):
    def body(new_unit):
        with new_unit() as unit:
            unit.session.execute(text("INSERT INTO effects (id) VALUES (1)"))
            unit.session.commit()
            with pytest.raises(exc.IntegrityError):
                unit.session.execute(text("INSERT OR ROLLBACK INTO effects (id) VALUES (1)"))
            unit.session.rollback()
            with pytest.raises(ConnectionError, match="UNIQUE"):
                unit.commit(lambda connection: connection.execute(WRITE))

    in_units(body)
    assert embedded.effects() == []


def test_a_commit_on_the_pooled_connection_still_waits_for_the_delivery(embedded, in_units):
    def body(new_unit):
        with new_unit() as unit:
            unit.session.execute(WRITE)
            unit.session.connection().connection.commit()

    in_units(body)
    assert embedded.effects() == []


def test_a_cut_frees_the_lock_and_lets_nothing_more_commit(embedded, in_units):
    def body(new_unit):
        with new_unit() as unit:
            unit.session.execute(WRITE)
            unit.connection.cut()
            with closing(sqlite3.connect(embedded.engine.url.database, timeout=0)) as other:
                other.execute("BEGIN IMMEDIATE")
            with pytest.raises(ConnectionError):
                unit.session.execute(WRITE)
            assert unit.broken

    in_units(body)
    assert embedded.effects() == []
