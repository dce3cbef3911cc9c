"""What the bus makes of the entries in DATABASES."""

from collections.abc import Iterator
from contextlib import contextmanager
from os.path import splitext
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connections
from sqlalchemy import URL, exc

from celerybus.django import internals
from celerybus.django.internals import Wrapper
from celerybus.model.errors import BusError, did_you_mean
from celerybus.store.backends.foreign import ForeignKind, foreign_kind


def wrapper_class(alias: str) -> Any:
    if alias not in connections.settings:
        hint = did_you_mean(alias, connections.settings)
        raise BusError(f"bus_database_alias is {alias!r}, which is not in DATABASES.{hint}")
    return internals.wrapper_class_of(connections.settings[alias]["ENGINE"])


def kind_of(alias: str) -> ForeignKind:
    backend = wrapper_class(alias)
    try:
        return foreign_kind(backend.vendor, internals.driver_of(backend))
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
        arguments = internals.driver_arguments(wrapper_class(alias)(settings, alias))
    except ImproperlyConfigured as error:
        raise BusError(str(error)) from None
    return kind.url(arguments, settings["OPTIONS"].get("assume_role"))


def is_test_database(alias: str) -> bool:
    """By its name, since the environment of tests can also be set up in a shell, on a database that is real."""
    settings = connections.settings[alias]
    name, chosen = str(settings["NAME"]), settings["TEST"]["NAME"]
    is_named_so = name.startswith(("test_", "file:memorydb_")) or bool(chosen and name.startswith(splitext(chosen)[0]))
    return internals.is_testing() and is_named_so


def wait_for_write_lock(alias: str) -> None:
    """Workers write all the time, so on SQLite an atomic() that has read could fail at once at its first write."""
    if internals.has_transaction_modes(wrapper_class(alias)):
        connections.settings[alias]["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")


@contextmanager
def as_django_errors(wrapper: Wrapper) -> Iterator[None]:
    """For the bus's statements in a transaction of the ORM's, which cannot go on after one has failed."""
    try:
        yield
    except exc.SQLAlchemyError as error:
        internals.note_broken(wrapper, error)
        if isinstance(error, exc.DBAPIError) and error.orig is not None:
            internals.raise_as_django(wrapper, error.orig)
        raise OperationalError(str(error)) from error
