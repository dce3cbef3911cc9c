"""`celerybus dev`, on a new project, with real processes."""

import re
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from celery import Celery

from celerybus import Bus
from harness import Process, free_port, wait_until
from tests.testing.test_init import init

TICKING = """
import time
from pathlib import Path
from app import bus

@bus.job(every=0.2)
def tick(ctx):
    Path({name!r}).touch()
    time.sleep({busy_for})
"""


def dev(project, *flags):
    return Process([Path(sys.executable).with_name("celerybus"), "-A", "app", "dev", "-c", "1", *flags], project)


def emit_in(project, *event):
    app = Celery(broker=f"sqla+sqlite:///{project}/broker.db", set_as_current=False)
    app.conf.bus_database_url = f"sqlite:///{project}/app.db"
    bus = Bus(app)
    with closing(bus.runtime):
        bus.emit(*event)


def page_at(link):
    with suppress(httpx.HTTPError), httpx.Client(follow_redirects=True, trust_env=False) as browser:
        return browser.get(link).raise_for_status().text
    return ""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_it_outlives_a_syntax_error_reloads_at_each_save_and_stops_at_ctrl_c(tmp_path):
    init(tmp_path)
    events, job = tmp_path / "app/events.py", tmp_path / "schedules/tick.py"
    sound = events.read_text()
    events.write_text("def broken(:")
    job.write_text(TICKING.format(name="first", busy_for=0))
    with dev(tmp_path, "--port", str(free_port())) as running:
        running.wait_for_log("The worker has ended", 90)
        assert "SyntaxError" in running.log

        events.write_text(sound)
        running.wait_until((tmp_path / "first").exists, 90)
        emit_in(tmp_path, "user.signed_up", {"id": "1", "email": "ada@example.com"})
        running.wait_for_log("'welcome' to 'ada@example.com'", 90)
        running.wait_for_log("The account of '1' is ready", 90)

        job.write_text(TICKING.format(name="other", busy_for=0))
        running.wait_until((tmp_path / "other").exists, 90)
        [link] = re.findall(r"http://\S+", running.log)
        running.wait_until(lambda: ">healthy<" in page_at(link), 90, "a clean overview")

        before = running.log
        running.signal(signal.SIGINT)
        assert running.wait(60) == 0
        assert running.family() == []
        assert "Traceback" not in running.log.removeprefix(before)
        assert running.log.count("Reloading") == 2  # so its own databases and files cause none


@pytest.mark.slow
def test_a_handler_that_hangs_does_not_keep_it_from_stopping(tmp_path):
    init(tmp_path)
    (tmp_path / "schedules/tick.py").write_text(TICKING.format(name="began", busy_for=1000))
    with dev(tmp_path, "--no-dashboard") as running:
        running.wait_until((tmp_path / "began").exists, 90)
        running.signal(signal.SIGTERM)
        assert running.wait(60) == 0
        assert "The worker was still busy" in running.log
        assert "dashboard" not in running.log.split("\n")[0]
        wait_until(lambda: not running.family())
