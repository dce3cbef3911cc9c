"""Sites whose servers a test may break."""

import pytest

from harness import Postgres, Proxy, Redis
from tests.conftest import server


@pytest.fixture
def own_redis():
    with server(Redis) as running:
        yield running


@pytest.fixture
def own_postgres():
    with server(Postgres) as running:
        yield running


@pytest.fixture
def redis_site(postgres, own_redis, make_site):
    return make_site(postgres.create_database(), own_redis.url)


@pytest.fixture
def postgres_site(own_postgres, own_redis, make_site):
    return make_site(own_postgres.create_database(), own_redis.url)


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as running:
        yield running
