"""Finds the project's bus, and its handlers."""

from importlib import import_module
from importlib.util import find_spec

from celery import current_app
from django.apps import apps
from django.conf import settings
from django.utils.module_loading import module_has_submodule

from celerybus.bus import Bus
from celerybus.celery.attach import Attachment, attachments
from celerybus.engine.discovery import import_tree
from celerybus.model.errors import BusError

_HANDLERS_IN = ("subscribers", "schedules", "workflows")


def import_handlers() -> None:
    """In every process: one that emits needs the declarations too."""
    for app in apps.get_app_configs():
        for name in getattr(app, "bus_modules", _HANDLERS_IN):
            if module_has_submodule(app.module, name):
                import_tree(f"{app.name}.{name}", "which is in an installed app", skipping=("tests", "migrations"))


def buses() -> list[Bus]:
    return [each.app.celerybus for each in _attachments()]


def attachment() -> Attachment:
    """That of the one bus, or among several that of Celery's current app."""
    found = _attachments()
    if len(found) > 1:
        found = [each for each in found if each.app == current_app] or found
    if len(found) != 1:
        raise BusError(
            f"The project has {len(found) or 'no'} buses. Call `bus = Bus(app)` once, in the celery.py beside its "
            "settings or in another module that is imported as Django starts."
        )
    return found[0]


def bus() -> Bus:
    found: Bus = attachment().app.celerybus
    return found


def _attachments() -> list[Attachment]:
    package = (getattr(settings, "SETTINGS_MODULE", None) or "").partition(".")[0]
    if not attachments and package and hasattr(import_module(package), "__path__") and find_spec(f"{package}.celery"):
        import_module(f"{package}.celery")
    return list(attachments)
