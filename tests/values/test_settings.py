"""The `bus_` settings, however a Celery app is configured."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from celery import Celery

from celerybus import Bus, BusError


def settings_of(namespace=None, later=(), **module):
    app = Celery("tests", set_as_current=False)
    app.config_from_object(SimpleNamespace(**module), namespace=namespace)
    bus = Bus(app)
    if later:
        app.conf.update(later)
    return bus.runtime.settings


def test_settings_are_taken_as_text():
    read = settings_of(bus_retention="3600", bus_max_retries="3", bus_retry_jitter="false", bus_packages="a, b.c")
    assert (read.retention, read.retry.max_retries, read.retry.retry_jitter) == (3600, 3, False)
    assert read.packages == ("a", "b.c")
    read = settings_of(bus_retention="7d", bus_time_limit="2 min", bus_max_retries="None", bus_retry_backoff="True")
    assert read.retention == 604_800
    assert (read.retry.time_limit, read.retry.max_retries, read.retry.retry_backoff) == (120, None, 1)


def test_a_namespace_is_honoured_and_the_project_keeps_its_own_names():
    read = settings_of("CELERY", CELERY_BUS_RETENTION=5, BUS_RETENTION=6, BUS_MAX_RETRIES=2, BUS_ROUTES=["42"])
    assert (read.retention, read.retry.max_retries) == (5, 2)


@pytest.mark.parametrize(("namespace", "key"), [(None, "bus_retention"), ("CELERY", "CELERY_BUS_RETENTION")])
def test_a_later_update_overrides_the_module(namespace, key):
    assert settings_of(namespace, {"bus_retention": 9}, **{key: 5}).retention == 9


@pytest.mark.parametrize(
    ("namespace", "key"), [(None, "bus_databse_url"), (None, "BUS_DATABSE_URL"), ("CELERY", "CELERY_BUS_DATABSE_URL")]
)
def test_a_misspelt_setting_is_named_with_the_likely_one_and_not_its_value(namespace, key):
    with pytest.raises(BusError, match=r"'bus_databse_url' is not a setting.*Did you mean 'bus_database_url'") as error:
        settings_of(namespace, **{key: "postgresql://ada:hunter2@localhost/shop"})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bus_retention", "6M"),
        ("bus_retention", 0),
        ("bus_max_retries", -1),
        ("bus_time_limit", None),
        ("bus_retry_jitter", "maybe"),
        ("bus_autoretry_for", ["ValueError"]),
        ("bus_packages", ["subscribers/"]),
        ("bus_async_connections", 1.5),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(BusError, match=f"^{key} must"):
        settings_of(**{key: value})


def test_the_settings_do_not_show_the_password():
    assert "hunter2" not in repr(settings_of(bus_database_url="postgresql://ada:hunter2@localhost/shop"))


def test_importing_every_public_name_loads_nothing_that_only_workers_and_tools_need():
    listing = [sys.executable, "-c", "import sys; from celerybus import *; print(*sys.modules)"]
    loaded = set(subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split())
    assert "celerybus.bus" in loaded
    heavy = {"alembic", "httpx", "jinja2", "opentelemetry", "psycopg", "redis", "rich", "sqlalchemy.orm", "starlette"}
    assert not loaded & heavy
