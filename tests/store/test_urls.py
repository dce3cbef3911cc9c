"""Database URLs, as hosts hand them out and people paste them."""

import traceback
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import PostgresDsn, SecretStr
from sqlalchemy import make_url

from celerybus import BusError
from celerybus.store.database import open_database
from celerybus.store.tables import events
from harness import Postgres
from harness.waiting import free_port
from tests.conftest import server
from tests.support.scenario import make_bus

PASSWORD = "hunter2"


def bus_on(url):
    return make_bus(lambda bus: None, {"bus_database_url": url, "broker_url": "memory://"})


def test_every_spelling_of_a_postgresql_url_reaches_the_database(production):
    production.deploy(lambda bus: None)
    plain = production.database_url
    rest = plain.removeprefix("postgresql")
    spellings = [
        *(f"{scheme}{rest}" for scheme in ("postgres", "postgis", "postgresql+asyncpg", "postgresql+psycopg2")),
        f"  {plain}\r\n",
        f'"{plain}"',
        f"{plain}?ssl=false&prepared_statement_cache_size=0&timeout=9",
        f"{plain}?schema=public&pgbouncer=true&connection_limit=1",
        f"{plain}?sslmode=disable&application_name=shop",
        plain.replace("postgres@", "postgres:p%40ss@") + "?application_name=shop",
        SecretStr(plain),
        PostgresDsn(plain),
        make_url(plain),
    ]
    for url in spellings:
        bus = bus_on(url)
        bus.emit("thing.happened")
        bus.runtime.close()
    assert production.count(events) == len(spellings)


def test_a_sqlite_url_is_fixed_to_one_file_whatever_the_driver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    urls = ["sqlite:///shop.db ", "sqlite+aiosqlite:///./shop.db", "sqlite:///file:shop.db?uri=true"]
    assert {str(open_database(url)) for url in urls} == {f"sqlite:///{tmp_path.resolve()}/shop.db"}


@pytest.mark.parametrize("user", ["ada", "ada:p%40ss", "ada@server:pass"])
def test_an_at_sign_in_an_option_or_a_user_name_does_not_change_the_host(user):
    url = open_database(f"postgresql://{user}@localhost:6000/shop?application_name=a@b").url
    assert (url.host, url.port, url.database, url.query) == ("localhost", 6000, "shop", {"application_name": "a@b"})


def refusal(action):
    with pytest.raises(BusError) as caught:
        action()
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        (None, "is not set"),
        (" ", "is not set"),
        (f"mysql://ada:{PASSWORD}@localhost/shop", "names 'mysql'; celerybus needs PostgreSQL or SQLite"),
        (f"host=localhost password={PASSWORD}", "is not a URL"),
        (f"postgresql://ada:{PASSWORD}/shop", "is not a URL"),
        (f"postgresql://ada:a@{PASSWORD}@localhost/shop", "%40"),
        (f"postgresql://ada:a@b/{PASSWORD}@localhost/shop", "%40"),
        (f"postgresql://ada:a@{PASSWORD}?b@localhost/shop", "%40"),
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
    ],
)
def test_a_url_that_cannot_work_is_refused_without_its_password(url, complaint):
    assert complaint in refusal(lambda: open_database(url))


@given(st.text("@:/?#&%+ a", max_size=5))
def test_no_part_of_a_password_is_shown_whatever_it_holds(marks):
    try:
        shown = str(open_database(f"postgresql://ada:{PASSWORD}{marks}{PASSWORD}@localhost/shop"))
    except BusError as error:
        shown = str(error)
    assert PASSWORD not in shown


def test_a_database_that_cannot_be_used_is_explained_without_its_password(postgres, tmp_path, caplog):
    (tmp_path / "text.db").write_text("not a database, but long enough to have a header" * 9)
    signed = postgres.url.replace("postgres@", f"postgres:{PASSWORD}@")
    complaints = {
        signed.replace(str(postgres.port), str(free_port())): "refused",
        f"{signed}_typo": "does not exist",
        f"{postgres.url}_typo?password={PASSWORD}": "does not exist",
        f"{signed}?sslmod=require": "sslmod",
        f"sqlite:///{tmp_path}/missing/shop.db": "does not exist",
        f"sqlite:///{tmp_path}/text.db": "not a database",
    }
    for url, complaint in complaints.items():
        bus = bus_on(url)
        assert complaint in refusal(bus.migrate)
        assert complaint in refusal(lambda bus=bus: bus.emit("thing.happened"))
        bus.runtime.close()
    assert PASSWORD not in caplog.text


def test_several_hosts_and_a_sockets_folder_are_read_as_libpq_reads_them():
    with server(Postgres, unix_socket_directories="/tmp") as postgres:
        dead, port = f"127.0.0.1:{free_port()}", postgres.port
        for url in (
            f"postgresql://postgres:{PASSWORD}@{dead},127.0.0.1:{port}/postgres?target_session_attrs=read-write",
            f"postgres://postgres@%2Ftmp:{port}/postgres",
            f"postgresql://postgres@{dead},%2ftmp:{port}",
            f"postgresql://postgres@localhost:{port}/postgres?host=/tmp&socket_timeout=5",
            f"postgresql:///?host=/tmp&port={port}&user=postgres&dbname=postgres",
        ):
            with closing(open_database(url)) as database, database.transaction() as connection:
                assert connection.exec_driver_sql("SHOW port").scalar() == str(port)
    assert open_database("postgresql://[::1]:6000,b/shop").url.query == {"host": "::1,b", "port": "6000,5432"}
