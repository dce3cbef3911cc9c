"""`python -m demo`, from start to end and cut short."""

import os
import signal
import sys

import psutil
import pytest

from harness import Process
from tests.support.site import IMPORTABLE


@pytest.fixture
def play(tmp_path):
    """Starts the demo in an empty folder. Afterwards nothing of it may be left, on disk or running."""
    real_database = f"sqlite:///{tmp_path}/not-for-the-demo.db"
    env = {"TMPDIR": str(tmp_path), "DATABASE_URL": real_database}
    started = []

    def start(*arguments):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*IMPORTABLE, os.environ.get("PYTHONPATH")]))
        started.append(Process([sys.executable, *(arguments or ("-m", "demo"))], tmp_path, env).start())
        return started[-1]

    yield start
    left = [each for each in psutil.process_iter(["cwd"]) if (each.info["cwd"] or "").startswith(str(tmp_path))]
    for demo in started:
        demo.kill()
    assert left == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demo_shows_all_that_it_claims(play, start_method):
    demo = play()

    assert demo.wait(170) == 0, demo.log
    assert demo.log.count("     ok  ") == 4
    story = ["places an order", "to ada@example.com", "emits the same order again", "comes back", "has the order"]
    places = [demo.log.index(text) for text in story]
    assert places == sorted(places)


@pytest.mark.slow
def test_ctrl_c_ends_the_demo_and_all_that_it_started(play):
    demo = play()
    demo.wait_until(lambda: len(demo.children()) >= 4, 120, "the worker, its pool and the beat")
    demo.signal(signal.SIGINT)

    assert demo.wait(60) == 130
    assert "Traceback" not in demo.log


@pytest.mark.slow
def test_the_demo_fails_if_more_than_the_erp_retries(play):
    sabotage = """
import runpy
from harness import MailServer
start = MailServer.start
MailServer.start = lambda server: server.refuse(times=1) or start(server)
runpy.run_module("demo", run_name="__main__")
"""
    demo = play("-c", sabotage)

    assert demo.wait(170) == 1, demo.log
    assert "FAILED  only the ERP retried" in demo.log
