"""Has `manage.py migrate` migrate the bus, and the test runners its tables in the test's database."""

from collections.abc import Iterator
from contextlib import closing

from django.core.management.base import CommandError

from celerybus.django import project
from celerybus.django.databases import is_test_database
from celerybus.django.internals import is_testing
from celerybus.model.errors import BusError
from celerybus.runtime import Runtime
from celerybus.store import migrating, schema
from celerybus.store.reused_tables import empty_tables


def upgrade_tables(using: str, **_: object) -> None:
    """Before the project's own migrations, which may emit."""
    for runtime in _runtimes_on(using):
        if is_testing():
            runtime.forget_database()
        try:
            with closing(runtime.database):
                migrating.migrate(runtime.callers, schema.upgrade, [])
        except BusError as error:
            raise CommandError(f"celerybus: {error}") from None


def record_handlers(using: str, plan: object = None, **_: object) -> None:
    """After them, since a migration hook may use their tables. A flush leads here too, with no `plan`."""
    for runtime in _runtimes_on(using):
        try:
            with closing(runtime.database):
                if plan is None and is_test_database(using):  # Django empties only the tables of models
                    empty_tables(runtime.database)
                runtime.discover()
                runtime.record_or_explain()
        except BusError as error:
            raise CommandError(f"celerybus: {error}") from None


def _runtimes_on(alias: str) -> Iterator[Runtime]:
    return (bus.runtime for bus in project.buses() if bus.runtime.settings.database_alias == alias)
