"""What happens as Django starts."""

from contextlib import suppress

from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate, pre_migrate

from celerybus.bus import Bus
from celerybus.django import async_calls, migrating, project, routing
from celerybus.django.checks import check_project
from celerybus.django.databases import wait_for_write_lock
from celerybus.django.framework import DjangoFramework
from celerybus.model.errors import BusError
from celerybus.model.settings import Settings
from celerybus.runtime import Runtime


class BusConfig(AppConfig):
    name = "celerybus.django"
    label = "celerybus"

    def ready(self) -> None:
        routing.install()
        async_calls.install()
        checks.register(check_project, "celerybus")
        pre_migrate.connect(migrating.upgrade_tables, sender=self)
        post_migrate.connect(migrating.record_handlers, sender=self)
        project.import_handlers()
        for bus in project.buses():
            with suppress(BusError):  # the system checks report it
                wait_for_write_lock(Settings.of(bus.app.conf, bus.app.namespace).database_alias)

    @property
    def bus(self) -> Bus:
        return project.bus()

    def framework_for(self, runtime: Runtime) -> DjangoFramework:
        return DjangoFramework(runtime)
