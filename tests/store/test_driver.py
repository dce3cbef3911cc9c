"""Statements that travel together behave as if each had been sent alone."""

from contextlib import suppress

import psycopg
import pytest
from sqlalchemy import exc, text

from celerybus import BusError
from celerybus.store.backends.statements import Statement, spelt
from tests.support.scenario import effects

ADD = spelt("INSERT INTO effects (what) VALUES (:what)")
DIVIDE = Statement(text("SELECT 6 / CAST(:by AS int)"))
PREPARED_BY_THEN = 8


@pytest.fixture
def database(production):
    return production.deploy(lambda bus: None).runtime.database


def test_what_is_queued_comes_before_any_later_statement_and_is_gone_after_a_rollback(production, database):
    with database.transaction() as connection:
        ADD.send(connection, what="queued")
        connection.execute(effects.insert().values(what="executed"))
        ADD.send(connection, what="last")
    with suppress(KeyError), database.transaction() as connection:
        ADD.send(connection, what="undone")
        raise KeyError
    with database.transaction() as connection:
        assert DIVIDE.scalar(connection, by=2) == 3

    assert production.effects() == ["queued", "executed", "last"]


def test_an_error_in_a_queued_statement_stops_the_commit_and_spoils_nothing(production, database):
    def divide_by_zero():
        with database.transaction() as connection:
            ADD.send(connection, what="before")
            DIVIDE.send(connection, by=0)
            ADD.send(connection, what="after")

    for _ in range(2):  # while the statements are being prepared, and after
        with pytest.raises(exc.DataError, match="division by zero"):
            divide_by_zero()
    with database.transaction() as connection:
        ADD.send(connection, what="later")

    assert production.effects() == ["later"]


def test_text_is_stored_whole_or_refused(production, database):
    with database.transaction() as connection:
        ADD.send(connection, what="'; $1 %s é 🙂")
    with pytest.raises(exc.DataError, match="NUL"), database.transaction() as connection:
        ADD.send(connection, what="cut\0short")

    assert production.effects() == ["'; $1 %s é 🙂"]


def test_a_first_statement_that_carries_the_begin_is_in_the_transaction(production, database):
    adding = effects.insert().returning(effects.c.what)
    for number in range(PREPARED_BY_THEN):
        with database.engine.begin() as connection:
            assert connection.scalar(adding, {"what": str(number)}) == str(number)
    with database.engine.connect() as connection:
        assert connection.scalar(adding, {"what": "undone"}) == "undone"
        connection.rollback()

    assert production.effects() == [str(number) for number in range(PREPARED_BY_THEN)]


def test_a_handler_can_use_a_pipeline_of_its_own(production, database):
    for _ in range(PREPARED_BY_THEN):
        with database.engine.begin() as connection, connection.connection.driver_connection.pipeline():
            connection.connection.driver_connection.execute("INSERT INTO effects (what) VALUES (%s)", ["piped"])

    assert production.effects() == ["piped"] * PREPARED_BY_THEN


def test_a_database_that_cannot_store_unicode_is_refused_at_the_start(postgres, redis, make_site):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    site = make_site(postgres.url_of("latin"), redis.url)
    bus = site.deploy(lambda bus: None, migrate=False)
    with site.session() as session:
        for action in (bus.migrate, lambda: bus.emit("a.b"), lambda: bus.emit("a.b", session=session)):
            with pytest.raises(BusError, match=r"LATIN1.*UTF8"):
                action()


def test_statements_are_prepared_again_after_a_handler_has_dropped_them(production, database):
    database.engine.dispose()
    for what in ("first", "second"):
        with database.transaction() as connection:
            ADD.send(connection, what=what)
        with database.engine.begin() as connection:
            connection.execute(text("DEALLOCATE ALL"))

    assert production.effects() == ["first", "second"]


def test_a_pooled_connection_that_the_server_has_ended_is_replaced_unnoticed(production, database):
    with database.transaction() as connection:
        pid = connection.scalar(text("SELECT pg_backend_pid()"))
    assert production.rows(text(f"SELECT pg_terminate_backend({pid}, 10000)")) == [(True,)]
    with database.transaction() as connection:
        ADD.send(connection, what="stored")

    assert production.effects() == ["stored"]
