"""With PROBE_LIVE set, real workers run the handlers. Otherwise `testbus` does, under pytest-django."""

import os
import time

import django
import pytest
from django.db import connection

IS_LIVE = bool(os.environ.get("PROBE_LIVE"))
UNFINISHED = "SELECT (SELECT count(*) FROM bus_outbox) + (SELECT count(*) FROM bus_deliveries WHERE state != 'failed')"

if IS_LIVE:
    django.setup()


def column(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return [row[0] for row in cursor.fetchall()]


@pytest.fixture(params=["workers"] if IS_LIVE else ["db", "transactional_db"])
def settle(request):
    """A function that returns once all work is over, with the errors of the deliveries that have failed."""
    from probes.models import Row

    if IS_LIVE:
        Row.objects.all().delete()
        column("DELETE FROM bus_deliveries RETURNING subject")
    else:
        request.getfixturevalue(request.param)
        testbus = request.getfixturevalue("testbus")

    def wait():
        deadline = time.monotonic() + 40
        while column(UNFINISHED) != [0]:
            assert time.monotonic() < deadline, column("SELECT error FROM bus_deliveries")
            time.sleep(0.02) if IS_LIVE else testbus.advance(1, ticks=False, raise_errors=False)
        return column("SELECT error FROM bus_deliveries")

    return wait


def pytest_configure(config):
    config.addinivalue_line("markers", "django_db: pytest-django's, which is left out beside real workers")
