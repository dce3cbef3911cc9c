"""Finds out whether a bus is in a Django project. Nothing here imports Django unless the process has asked for it."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Protocol, TypeVar

from celerybus.engine.background import log
from celerybus.store.backends.borrowed_database import BorrowedDatabase
from celerybus.store.database import Database
from celerybus.transactions.base import HandlerTransactions, Transaction

T = TypeVar("T")

APP = "celerybus.django"
NOT_INSTALLED_ID = "celerybus.not_installed"
NOT_INSTALLED = (
    f"{APP!r} is not in INSTALLED_APPS. Without it an emit commits even if its transaction.atomic() rolls back, "
    "and a handler's ORM writes are repeated by each retry."
)


class Framework(Protocol):
    """What owns the application's connections and transactions, in place of the sessions that it would pass."""

    def open_database(self) -> Database: ...
    def open_test_database(self) -> BorrowedDatabase: ...
    def clean_up_after_test(self, database: BorrowedDatabase) -> None: ...
    def callers_transaction(self, *, writes: bool) -> Transaction: ...
    def is_in_transaction(self) -> bool: ...
    def handler_transactions(self) -> HandlerTransactions: ...

    def with_connections(self, hook: Callable[[T], object]) -> Callable[[T], object]:
        """For a function that is called on a thread of the engine's."""

    async def in_thread(self, work: Callable[[], T]) -> T:
        """On the thread that has the calling task's connection."""


def _is_in_django() -> bool:
    conf = sys.modules.get("django.conf")
    is_named = bool(os.environ.get("DJANGO_SETTINGS_MODULE")) and find_spec("django") is not None
    return is_named or (conf is not None and conf.settings.configured)


def _lists_app() -> bool:
    from django.conf import settings

    return any(f"{name}.".startswith(f"{APP}.") for name in settings.INSTALLED_APPS)


def set_up() -> None:
    """Before handlers are imported, since they import models."""
    if _is_in_django():
        import django
        from django.apps import apps

        if not apps.ready and not apps.loading:
            django.setup()


def installed_app() -> Any:
    """The AppConfig of `celerybus.django`, if this is a project that lists it."""
    if not (_is_in_django() and _lists_app()):
        return None
    from django.apps import apps

    set_up()
    return apps.get_app_config("celerybus")


def framework_of(runtime: object) -> Framework | None:
    if app := installed_app():
        framework: Framework = app.framework_for(runtime)
        return framework
    if _is_in_django():
        from django.conf import settings

        if NOT_INSTALLED_ID not in settings.SILENCED_SYSTEM_CHECKS:
            log.warning("%s", NOT_INSTALLED)
    return None


def register_check() -> None:
    """As a bus is made, which may be before Django has read its settings."""
    if _is_in_django():
        from django.core import checks

        checks.register(_check_installed)


def _check_installed(**_: object) -> list[Any]:
    from django.core import checks

    return [] if _lists_app() else [checks.Warning(NOT_INSTALLED, hint=f"Add {APP!r}.", id=NOT_INSTALLED_ID)]
