"""On SQLite, a handler's connection is its own: in what it sets there, and in the errors that it brings on itself."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import exc, text
from sqlalchemy.util import greenlet_spawn

from celerybus.store.backends.sqlite import connections as sqlite

WRITE = text("INSERT INTO effects (what) VALUES ('written')")


@pytest.fixture(params=["sync", "async"])
def in_handler(request, embedded, monkeypatch):
    """Calls a function with a maker of transactions: on the event loop, for async ones."""
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 0.05)
    runtime = embedded.deploy(lambda bus: None).runtime

    async def on_loop(body):
        engine = runtime.database.async_engine(1)
        try:
            await greenlet_spawn(body, lambda: closing(runtime.handler_transactions().begin_async(engine, None)))
        finally:
            await engine.dispose()

    if request.param == "sync":
        return lambda body: body(lambda: closing(runtime.handler_transactions().begin()))
    return lambda body: asyncio.run(on_loop(body))


def test_pragmas_attachments_and_temporary_tables_neither_stop_the_mark_nor_reach_the_next_handler(
    embedded, in_handler
):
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

    def body(begin):
        for sql in leavings:
            with begin() as transaction:
                transaction.session.execute(text(sql))
                transaction.commit(lambda connection: connection.execute(WRITE))
            with begin() as transaction:
                assert transaction.session.execute(state).one() == (0, 0, 0, 0)

    in_handler(body)
    assert len(embedded.effects()) == len(leavings)


@pytest.mark.parametrize(
    "statements",
    [
        ["PRAGMA query_only = ON", WRITE.text],
        ["ATTACH '/no/such/folder/other.db' AS other"],
        ["PRAGMA max_page_count = 1", "INSERT INTO effects (what) VALUES (zeroblob(1000000))"],
    ],
)
def test_an_error_that_a_handler_brings_on_itself_is_no_outage(in_handler, statements):
    def body(begin):
        with begin() as transaction:
            with pytest.raises(exc.OperationalError):
                list(map(transaction.session.execute, map(text, statements)))
            assert not transaction.met_an_outage

    in_handler(body)


@pytest.mark.parametrize("is_own", [True, False])
def test_a_lock_is_an_outage_unless_it_went_with_the_handler(embedded, in_handler, is_own):
    def body(begin):
        with begin() as transaction, closing(sqlite3.connect(embedded.engine.url.database)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(exc.OperationalError, match="locked"):
                transaction.session.execute(WRITE)
            if is_own:
                other.rollback()
            assert transaction.met_an_outage != is_own

    in_handler(body)


def test_when_sqlite_rolls_back_what_a_handler_had_committed_the_rest_cannot_commit(embedded, in_handler):
    def body(begin):
        with begin() as transaction:
            transaction.session.execute(text("INSERT INTO effects (id) VALUES (1)"))
            transaction.session.commit()
            with pytest.raises(exc.IntegrityError):
                transaction.session.execute(text("INSERT OR ROLLBACK INTO effects (id) VALUES (1)"))
            transaction.session.rollback()
            with pytest.raises(ConnectionError, match="UNIQUE"):
                transaction.commit(lambda connection: connection.execute(WRITE))

    in_handler(body)
    assert embedded.effects() == []


def test_a_commit_on_the_pooled_connection_still_waits_for_the_delivery(embedded, in_handler):
    def body(begin):
        with begin() as transaction:
            transaction.session.execute(WRITE)
            transaction.session.connection().connection.commit()

    in_handler(body)
    assert embedded.effects() == []


def test_a_cut_frees_the_lock_and_lets_nothing_more_commit(embedded, in_handler):
    def body(begin):
        with begin() as transaction:
            transaction.session.execute(WRITE)
            transaction.cut()
            with closing(sqlite3.connect(embedded.engine.url.database, timeout=0)) as other:
                other.execute("BEGIN IMMEDIATE")
            with pytest.raises(ConnectionError):
                transaction.session.execute(WRITE)
            assert transaction.met_an_outage

    in_handler(body)
    assert embedded.effects() == []
