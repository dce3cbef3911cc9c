"""Emitting from a server that forks after it has loaded the application."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from celerybus.celery.queues import NEW_EVENTS_QUEUE
from harness import Process, free_port
from harness.waiting import LOOPBACK, is_listening
from tests.faults.workload import assert_effects, steady, worked


@pytest.mark.slow
def test_the_children_of_gunicorn_with_preload_emit_and_announce(site):
    bus, port = site.deploy(steady), free_port()
    flags = ["--preload", "--workers=3", "--max-requests=10", "--no-control-socket", f"--bind={LOOPBACK}:{port}"]
    flags.append("--graceful-timeout=5")  # a child that is still booting misses the SIGTERM, and is killed only then
    command = [sys.executable, "-m", "gunicorn", *flags, "tests.deployments.web:application"]
    web = site.keep(Process(command, site.folder, site.env).start())
    web.wait_until(lambda: is_listening(port), 60)

    with httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=60, trust_env=False) as client:
        with ThreadPoolExecutor(4) as clients:
            pids = set(clients.map(lambda n: client.get(f"/{n}").raise_for_status().text, range(60)))
        with bus.app.connection_for_read() as connection:
            connection.default_channel.queue_purge(NEW_EVENTS_QUEUE)
            for n in (60, 61):
                client.get(f"/{n}").raise_for_status()
            site.wait_until(lambda: connection.default_channel._size(NEW_EVENTS_QUEUE), what="an announcement")
    assert len(pids) > 3
    assert web.stop() == 0

    site.worker()
    site.settle()
    assert_effects(site, worked(["preloaded", *range(62)]))
    assert "Traceback" not in web.log
