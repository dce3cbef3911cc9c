"""The example with real workers and web servers, which are killed and lose their database."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import Postgres, free_port
from harness.waiting import is_listening
from tests.conftest import server

pytestmark = pytest.mark.slow

GATED = ["gated", "async_gated", "threaded_gated"]
ONCE_EACH = sorted(f"{name}{part}" for name in GATED for part in ("", ", after"))


def reach_gates(project):
    """Returns the processes whose handlers have written, and now wait."""
    project.run("\n".join(f"bus.emit('probe.{name}', {{}})" for name in GATED))
    marks = [project.folder / f"{name}.reached" for name in GATED]
    project.wait_until(lambda: all(mark.exists() and mark.read_text() for mark in marks))
    return {int(mark.read_text()) for mark in marks}


@pytest.mark.parametrize(
    ("variant", "start_method"), [("pool", "spawn"), ("psycopg2", "fork")], indirect=["start_method"]
)
def test_handlers_that_are_killed_midway_write_once(make_project, variant, start_method):
    project = make_project(variant).migrate()
    project.worker()
    for pid in reach_gates(project):
        os.kill(pid, signal.SIGKILL)

    assert project.rows() == []
    (project.folder / "gate").touch()
    project.settle()
    assert project.rows() == ONCE_EACH


def test_a_kill_on_sqlite_frees_the_lock(make_project):
    project = make_project("sqlite").migrate()
    worker = project.worker()
    project.run("bus.emit('probe.gated', {})")
    project.wait_until((project.folder / "gated.reached").exists)
    worker.kill()
    (project.folder / "gate").touch()
    project.worker()

    project.settle()
    assert project.rows() == ["gated", "gated, after"]


@pytest.mark.parametrize("variant", ["pool", "psycopg2"])
def test_a_restart_of_the_database_costs_no_attempt(make_project, variant):
    with server(Postgres) as postgres:
        project = make_project(variant, postgres).migrate()
        project.worker()
        elsewhere = "bus.emit_many([('probe.async_elsewhere', {'what': 'z'})] * 3)"
        project.run(elsewhere)
        project.settle()
        reach_gates(project)

        postgres.restart()
        (project.folder / "gate").touch()
        project.run(elsewhere)
        project.settle()

        assert project.rows() == [*ONCE_EACH, *"zzzzzz"]
        assert set(project.column("SELECT outcome FROM bus_attempts")) == {"done", "interrupted"}


@pytest.mark.parametrize(
    ("variant", "command"),
    [
        ("pool", "gunicorn --preload -w 2 --threads 2 -b 127.0.0.1:{port} probes.preloaded"),
        ("sqlite", "gunicorn --preload -w 2 -b 127.0.0.1:{port} probes.preloaded"),
        ("psycopg", "uvicorn --port {port} shop.asgi:application"),
    ],
)
def test_a_web_server_emits_what_commits_and_serves_the_dashboard(make_project, variant, command):
    project, port = make_project(variant).migrate(), free_port()
    session = project.run(
        "from django.contrib.auth.models import User; from django.test import Client\n"
        "(client := Client()).force_login(User.objects.create(username='ada', is_staff=True))\n"
        "print(client.cookies['sessionid'].value)"
    ).split()[-1]
    project.worker()
    project.start("-m", *command.format(port=port).split()).wait_until(lambda: is_listening(port))

    def order(total):
        form = {"email": "ada@example.com", "total": total}
        return httpx.post(f"http://127.0.0.1:{port}/orders/", data=form, timeout=60, trust_env=False).status_code

    with ThreadPoolExecutor(4) as clients:
        assert list(clients.map(order, [1, 5000] * 15)) == [201, 400] * 15
    project.settle()

    assert project.column("SELECT status FROM orders_order") == ["shipped"] * 15
    assert project.column("SELECT amount FROM orders_invoice") == [1] * 15
    assert project.column("SELECT count(*) FROM bus_events WHERE name = 'order.placed'") == [15]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}/bus", trust_env=False) as browser:
        assert browser.get("/events").status_code == 302
        browser.cookies["sessionid"] = session
        assert "order.placed" in browser.get("/events").text
        assert "function" in browser.get("/static/dashboard.js").text
        form = {"name": "invoice", "csrf": browser.cookies["celerybus_csrf"]}
        assert browser.post("/actions/pause", data=form).status_code == 303
