"""The pytest plugin. It imports nothing of the engine until a test asks for `testbus`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from celerybus.bus import Bus
    from celerybus.testing.testbus import TestBus

_DJANGOS_FIXTURES = {"db", "transactional_db", "live_server"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("celerybus_app", "The Celery app that has the bus, as for `celery -A`.", default="app")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """pytest-django makes test databases only for the tests that it sees asking, and leaves others on the real ones."""
    unmarked = [
        item
        for item in items
        if "testbus" in (fixtures := getattr(item, "fixturenames", ()))
        and _DJANGOS_FIXTURES.isdisjoint(fixtures)
        and not item.get_closest_marker("django_db")
    ]
    if unmarked and config.pluginmanager.hasplugin("django"):
        from celerybus.frameworks import installed_app

        for item in unmarked if (app := installed_app()) else ():
            item.add_marker(pytest.mark.django_db(databases={"default", app.bus.runtime.settings.database_alias}))


@pytest.fixture
def testbus(request: pytest.FixtureRequest) -> Iterator["TestBus"]:
    """The application's bus on a fresh database, with no broker, worker or real channel."""
    from celerybus.frameworks import installed_app
    from celerybus.testing.testbus import TestBus

    if app := installed_app():
        request.getfixturevalue("db")  # pytest-django's
    with TestBus(app.bus if app else _find_bus(request.config.getini("celerybus_app"))) as made:
        yield made


def _find_bus(name: str) -> "Bus":
    from celery.app.utils import find_app
    from celery.utils.imports import import_from_cwd

    from celerybus.bus import Bus
    from celerybus.model.errors import BusError

    advice = "Name its Celery app in the pytest option celerybus_app, as you would after `celery -A`."
    try:
        app = find_app(name, imp=import_from_cwd)
    except (ImportError, AttributeError) as error:
        raise BusError(f"Cannot load the application {name!r}: {error}. {advice}") from error
    bus = app if isinstance(app, Bus) else getattr(app, "celerybus", None)
    if not isinstance(bus, Bus):
        raise BusError(f"The application {name!r} has no Bus. {advice}")
    return bus
