"""Private servers for the whole run, and a fresh site on them for each test."""

import os
from contextlib import closing, contextmanager
from itertools import count

import pytest
from hypothesis import settings
from redis import Redis as Client

from harness import MissingProgram, Postgres, Redis
from tests.support.site import ROOT, Site

pytest.register_assert_rewrite("tests.faults.workload")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_redis_databases = count()


@contextmanager
def server(kind, *args, **options):
    """Skips the test where the program is not installed, except in CI."""
    try:
        made = kind(*args, **options)
    except MissingProgram as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))
    with made:
        yield made


@pytest.fixture(autouse=True)
def _no_real_services(monkeypatch):
    for name in ("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND", "DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=["fork", "spawn"])
def start_method(request, monkeypatch):
    """The test runs twice: with its workers' pools forked, as on Linux, and spawned, as on macOS."""
    if request.param == "spawn":
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/like_a_mac"), prepend=os.pathsep)
    return request.param


@pytest.fixture(scope="session")
def postgres():
    with server(Postgres) as running:
        yield running


@pytest.fixture(scope="session")
def redis():
    with server(Redis) as running:
        yield running


def _embedded_urls(folder):
    return f"sqlite:///{folder}/shop.db", f"sqla+sqlite:///{folder}/broker.db"


def _production_urls(postgres, redis):
    broker = f"{redis.url.rpartition('/')[0]}/{next(_redis_databases) % 16}"
    with Client.from_url(broker) as client:
        client.flushdb()
    return postgres.create_database(), broker


@pytest.fixture
def make_site(tmp_path, monkeypatch):
    """For a test that brings its own servers: `make_site(database_url, broker_url)`."""
    monkeypatch.setenv("BUS_FOLDER", str(tmp_path))
    sites = []

    def make(database, broker):
        sites.append(Site(tmp_path, database, broker))
        return sites[-1]

    yield make
    for site in sites:
        site.close()


@pytest.fixture
def embedded(make_site, tmp_path):
    return make_site(*_embedded_urls(tmp_path))


@pytest.fixture
def production(postgres, redis, make_site):
    return make_site(*_production_urls(postgres, redis))


@pytest.fixture(params=["embedded", "production"])
def site(request):
    """Each test that takes this runs on SQLite with the embedded broker, and on PostgreSQL with Redis."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=["embedded", "production"])
def shared_site(request, tmp_path_factory):
    """Like `site`, for a module whose tests can share one worker: starting one takes seconds."""
    folder = tmp_path_factory.mktemp("site")
    if request.param == "embedded":
        urls = _embedded_urls(folder)
    else:
        urls = _production_urls(request.getfixturevalue("postgres"), request.getfixturevalue("redis"))
    with closing(Site(folder, *urls)) as made:
        yield made
