"""The system checks, which `manage.py check` runs. They need no server."""

from django.core.checks import ERROR, WARNING, CheckMessage

from celerybus.bus import Bus
from celerybus.django import databases, project
from celerybus.django.internals import is_testing
from celerybus.model.errors import BusError
from celerybus.operations import checks
from celerybus.operations.values import Problem
from celerybus.store.urls import read_url


def check_project(**_: object) -> list[CheckMessage]:
    try:
        buses = project.buses() or [project.bus()]
    except BusError as error:
        problems = [Problem("error", "no_bus", str(error))]
    else:
        problems = [problem for bus in buses for problem in _problems_of(bus)]
    return [
        CheckMessage(ERROR if each.severity == "error" else WARNING, each.message, id=f"celerybus.{each.code}")
        for each in problems
    ]


def _problems_of(bus: Bus) -> list[Problem]:
    problems = checks.check(bus)
    if all(problem.code != "settings" for problem in problems):
        try:
            url = databases.url_of(bus.runtime.settings.database_alias)
            if not is_testing():  # a test's database may be in memory
                read_url(url)
            bus.runtime.framework  # noqa: B018 - it refuses what cannot be used with Django
        except BusError as error:
            problems.insert(0, Problem("error", "database", str(error)))
    return problems
