"""Runs the suites in `overlay/` inside the project, on each way of connecting."""

import pytest

from tests.django.project import VARIANTS

QUICK = ("sqlite", "psycopg")


def variants(quick):
    return [pytest.param(each, marks=[] if each in quick else [pytest.mark.slow]) for each in VARIANTS]


@pytest.mark.parametrize("variant", variants(quick=QUICK))
def test_under_pytest_django(make_project, variant):
    project = make_project(variant)
    project.manage("compilemessages")

    project.pytest("either_way.py", "with_testbus.py", "with_mail.py", "orders/tests.py")

    assert not (project.folder / "default.db").exists()
    assert not project.url or project.column("SELECT to_regclass('bus_events')") == [None]


@pytest.mark.parametrize("variant", ["sqlite", pytest.param("pool", marks=pytest.mark.slow)])
def test_under_djangos_own_runner(make_project, variant):
    project = make_project(variant)
    project.manage("compilemessages")

    assert "Ran 5 tests" in project.manage("test", "orders", *["--parallel", "2"] * (variant == "sqlite"))


@pytest.mark.parametrize("variant", variants(quick=["psycopg"]))
def test_with_real_workers(make_project, variant):
    project = make_project(variant).migrate()
    project.worker()

    project.pytest("-p", "no:django", "either_way.py", "with_workers.py", PROBE_LIVE="1")
