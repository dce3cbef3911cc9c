"""What the bus makes of the entries in DATABASES."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connections
from django.db.utils import load_backend
from sqlalchemy import URL, exc

from celerybus.model.errors import BusError, did_you_mean
from celerybus.store.backends.foreign import ForeignKind, foreign_kind

Wrapper = Any  # Django's DatabaseWrapper, of which each backend has its own


def wrapper_class(alias: str) -> Any:
    if alias not in connections.settings:
        hint = did_you_mean(alias, connections.settings)
        raise BusError(f"bus_database_alias is {alias!r}, which is not in DATABASES.{hint}")
    return load_backend(connections.settings[alias]["ENGINE"]).DatabaseWrapper


def kind_of(alias: str) -> ForeignKind:
    backend = wrapper_class(alias)
    try:
        return foreign_kind(backend.vendor, getattr(backend, "Database", None))
    except BusError:
        raise BusError(
            f"celerybus needs PostgreSQL or SQLite, and the ENGINE of DATABASES[{alias!r}] is "
            f"{connections.settings[alias]['ENGINE']!r}. CELERY_BUS_DATABASE_ALIAS can name another database."
        ) from None


def unpooled(alias: str) -> dict[str, Any]:
    """The settings without Django's pool, which Celery closes around each of its tasks."""
    given = connections.settings[alias]
    return {**given, "OPTIONS": {name: value for name, value in given["OPTIONS"].items() if name != "pool"}}


def url_of(alias: str) -> URL:
    kind, settings = kind_of(alias), unpooled(alias)
    try:
        arguments = wrapper_class(alias)(settings, alias).get_connection_params()
    except ImproperlyConfigured as error:
        raise BusError(str(error)) from None
    return kind.url(arguments, settings["OPTIONS"].get("assume_role"))


def wait_for_write_lock(alias: str) -> None:
    """Workers write all the time, so on SQLite an atomic() that has read could fail at once at its first write."""
    if hasattr(wrapper_class(alias), "transaction_modes"):
        connections.settings[alias]["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")


@contextmanager
def as_django_errors(wrapper: Wrapper) -> Iterator[None]:
    """For the bus's statements in a transaction of the ORM's, which cannot go on after one has failed."""
    try:
        yield
    except exc.SQLAlchemyError as error:
        if wrapper.in_atomic_block:
            wrapper.needs_rollback, wrapper.rollback_exc = True, error
        if isinstance(error, exc.DBAPIError) and error.orig is not None:
            with wrapper.wrap_database_errors:
                raise error.orig from None
        raise OperationalError(str(error)) from error
