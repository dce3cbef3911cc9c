"""A worker forks its pool's processes while its own threads are at work."""

import functools
import multiprocessing
import sys
import threading

import kombu.utils.objects
import pytest
from celery import Celery

from celerybus import Bus
from celerybus.celery.publisher import Publisher

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


@pytest.mark.parametrize("library", [functools, kombu.utils.objects])
def test_a_child_does_not_wait_for_the_lock_of_a_cached_property_that_another_thread_held(library):
    Bus(Celery(set_as_current=False))
    inside, forked = threading.Event(), threading.Event()

    class Slow:
        @library.cached_property
        def value(self):
            if not inside.is_set():
                inside.set()
                forked.wait()

    thread = threading.Thread(target=lambda: Slow().value)
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: Slow().value)
    child.start()
    forked.set()
    thread.join()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


def test_a_fork_waits_for_the_first_use_of_the_broker_which_imports_its_driver(monkeypatch):
    app, importing, imported = Celery(broker="memory://", set_as_current=False), threading.Event(), threading.Event()
    connect = app.connection_for_write

    def connect_slowly(**options):
        importing.set()
        imported.wait()
        return connect(**options)

    monkeypatch.setattr(app, "connection_for_write", connect_slowly)
    thread = threading.Thread(target=Publisher(app).announce_events, args=[100])
    thread.start()
    importing.wait()
    threading.Timer(0.3, imported.set).start()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not imported.is_set()))
    child.start()
    child.join()
    thread.join()
    assert child.exitcode == 0
