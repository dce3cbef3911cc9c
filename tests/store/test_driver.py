"""Statements that travel together behave as if each had been sent alone."""

import ctypes
import threading
import traceback
from contextlib import suppress
from datetime import date
from decimal import Decimal
from itertools import count

import psycopg
import pytest
from sqlalchemy import exc, text

from celerybus import BusError
from celerybus.store.backends.postgresql import driver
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


@pytest.mark.parametrize("change", ["ALTER TABLE effects ADD COLUMN more int", "SELECT 1; DEALLOCATE ALL"])
def test_a_prepared_statement_outlives_what_a_handler_changes(database, change):
    query = text("SELECT * FROM effects WHERE what = :what")
    with database.engine.begin() as connection:
        for _ in range(PREPARED_BY_THEN):
            connection.execute(query, {"what": "new"})
        assert connection.scalar(text("SELECT count(*) FROM pg_prepared_statements WHERE statement ~ 'FROM effects W'"))
        connection.exec_driver_sql(change)
        ADD.send(connection, what="new")
        assert connection.execute(query, {"what": "new"}).one().what == "new"


def test_prepared_statements_do_not_pile_up(database, monkeypatch):
    monkeypatch.setattr(driver, "_MOST_STATEMENTS", 10)
    for number in range(30):
        with database.engine.begin() as connection:
            for _ in range(PREPARED_BY_THEN):
                assert connection.scalar(text(f"SELECT {number}")) == number
            assert connection.scalar(text("SELECT count(*) FROM pg_prepared_statements")) < 15


def _outcome(engine, sql, given):
    try:
        with engine.connect() as connection:
            result = connection.exec_driver_sql(sql, given)
            return result.rowcount, result.returns_rows and (list(result.keys()), result.fetchone(), result.all())
    except exc.DBAPIError as error:
        return type(error), type(error.orig), error.orig.sqlstate, str(error.orig)


@pytest.mark.parametrize(
    ("sql", "given"),
    [
        ("SELECT %(a)s AS a, %(b)s, %(a)s, '100%%'", {"a": 1, "b": [Decimal("1.5")], "unused": 3}),
        ("SELECT %s, %s, %s, %s FROM generate_series(1, 3)", (b"\0", date(2030, 1, 2), None, "é")),
        ("SELECT length(%s)", ("x" * 3_000_000,)),
        ("SELECT 1 WHERE false", ()),
        ("SELECT 1; SELECT 2", ()),
        ("INSERT INTO effects (what) VALUES (%s)", [("x" * 1000,)] * 1000),
        ("INSERT INTO effects (id) VALUES (%s)", [(1,), (1,)]),
        ("UPDATE effects SET what = %(a)s", {"a": "none"}),
        ("SELECT %(missing)s", {"a": 1}),
        ("SELECT %s", (1, 2)),
        ("SELECT %s", (object(),)),
        ("SELECT 5 % 2, %s", (1,)),
        ("SELECT nothing", ()),
    ],
    ids=count(),
)
def test_a_statement_ends_as_it_would_on_plain_psycopg(production, database, sql, given):
    assert _outcome(database.engine, sql, given) == _outcome(production.engine, sql, given)


def test_the_begin_carries_the_options_of_the_connection(database):
    options = {"isolation_level": "SERIALIZABLE", "postgresql_readonly": True, "postgresql_deferrable": True}
    query = "SELECT " + ", ".join(
        f"current_setting('transaction_{n}')" for n in ("isolation", "read_only", "deferrable")
    )
    with database.engine.connect().execution_options(**options) as connection:
        assert connection.execute(text(query)).one() == ("serializable", "on", "on")


@pytest.mark.parametrize(
    "run", [lambda connection, query: connection.execute(query), lambda c, q: Statement(q).rows(c)]
)
def test_a_statement_that_gets_no_answer_is_given_up(database, run):
    with pytest.raises(exc.OperationalError, match="did not answer"), database.transaction(patience=0.2) as connection:
        run(connection, text("SELECT pg_sleep(3)"))
    with database.transaction() as connection:
        assert DIVIDE.scalar(connection, by=2) == 3


def test_time_in_which_another_thread_kept_the_gil_is_not_held_against_the_server(database):
    keeping_the_gil = threading.Timer(0.05, ctypes.PyDLL(None).sleep, [2])
    with database.transaction(patience=1) as connection:
        keeping_the_gil.start()
        assert connection.scalar(text("SELECT 1 FROM pg_sleep(2.3)")) == 1
    keeping_the_gil.join()


def test_a_statement_that_a_migration_has_outdated_fails_once_at_most(production, database):
    def read():
        with database.engine.begin() as connection:
            return list(connection.execute(text("SELECT * FROM effects WHERE id = :id"), {"id": 1}).keys())

    for _ in range(PREPARED_BY_THEN):
        read()
    with production.engine.begin() as connection:
        connection.execute(text("ALTER TABLE effects ADD COLUMN more int"))
    with suppress(exc.NotSupportedError):
        read()

    assert [read() for _ in range(PREPARED_BY_THEN)] == [["id", "what", "more"]] * PREPARED_BY_THEN


def test_an_error_in_sql_keeps_the_error_that_was_being_handled(database):
    try:
        raise TimeoutError("the provider is silent")
    except TimeoutError:
        with pytest.raises(exc.DataError) as raised, database.transaction() as connection:
            connection.execute(text("SELECT 1 / 0"))

    assert "TimeoutError: the provider is silent" in "".join(traceback.format_exception(raised.value))
