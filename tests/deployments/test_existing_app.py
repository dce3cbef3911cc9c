"""A Celery app that had tasks, routes and beat entries before it had a bus."""

import os
import signal
import time

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from celerybus import Priority
from tests.support.scenario import first_time, note, wait_at

CONF = {
    "task_default_queue": "legacy",
    "task_queues": {"legacy": {}, "reports": {}},
    "task_routes": {"old.report": {"queue": "reports"}, "*": {"queue": "legacy"}},
    "task_soft_time_limit": 1,
    "beat_schedule": {"pulse": {"task": "old.pulse", "schedule": 0.5}},
}


def grown_app(bus):
    app = bus.app

    @app.task(name="old.report", shared=False, bind=True)
    def report(self):
        note("report", queue=self.request.delivery_info["routing_key"], acks_late=self.acks_late)
        bus.emit("reported", {})

    @app.task(name="old.slow", shared=False)
    def slow():
        try:
            time.sleep(30)
        except SoftTimeLimitExceeded:
            note("soft limit")

    @app.task(name="old.deadly", shared=False)
    def deadly():
        note("deadly")
        os.kill(os.getpid(), signal.SIGKILL)

    @app.task(name="old.flaky", shared=False, autoretry_for=[ValueError], default_retry_delay=0.1)
    def flaky():
        if first_time("flaky"):
            raise ValueError
        note("retried")

    @app.task(name="old.pulse", shared=False)
    def pulse():
        note("pulse")

    @app.task(name="old.step", shared=False)
    def step():
        note("step", of="task")

    @bus.subscriber("reported")
    def slower_than_the_apps_limit(event, ctx):
        time.sleep(2.5)
        note("subscriber")

    @bus.job(every=0.5)
    def tick(ctx):
        note("tick")

    @bus.subscriber("hold")
    def hold(event, ctx):
        note("hold")
        wait_at("go")

    for level in (Priority.HIGH, Priority.DEFAULT, Priority.LOW):

        @bus.subscriber(f"at.{level.name}", name=f"at_{level.name}", priority=level)
        def at_level(event, ctx):
            note("step", of=event.name)


@pytest.mark.slow
def test_its_tasks_routes_acks_time_limits_and_beat_entries_are_as_they_were(site):
    app = site.deploy(grown_app, **CONF).app
    worker = site.worker()
    site.beat()
    for name in ("old.deadly", "old.report", "old.slow", "old.flaky"):
        app.tasks[name].delay()
    for what in ("report", "soft limit", "retried", "subscriber"):
        site.wait_for_notes(what)
    for what in ("pulse", "tick"):
        site.wait_for_notes(what, 3)
    worker.wait_for_log("WorkerLostError")
    site.wait_until(lambda: site.attempts("slower_than_the_apps_limit"))

    assert [(each["queue"], each["acks_late"]) for each in site.notes("report")] == [("reports", False)]
    assert len(site.notes("deadly")) == 1
    assert site.outcomes("slower_than_the_apps_limit") == ["done"]
    assert app.conf.task_routes == CONF["task_routes"]
    assert app.conf.beat_schedule == CONF["beat_schedule"]
    app.close()


@pytest.mark.slow
def test_its_queue_is_served_level_with_default(site):
    bus = site.deploy(grown_app, **CONF)
    site.worker(concurrency=1)
    bus.emit("hold", {})
    site.wait_for_notes("hold")
    for _ in range(20):
        bus.app.tasks["old.step"].delay()
    for name in ("at.LOW", "at.DEFAULT", "at.HIGH"):
        bus.emit(name, {})
    with bus.app.connection_for_read() as connection:
        for queue in ("events.low", "events.default", "events.high"):
            site.wait_until(lambda queue=queue: connection.default_channel._size(queue), what=f"a wake-up in {queue}")
    site.open("go")

    order = [each["of"] for each in site.wait_for_notes("step", 23)]
    assert order[0] == "at.HIGH"
    assert order.index("at.DEFAULT") < 10  # it does not wait for the app's whole backlog
    assert order[-1] == "at.LOW"
    bus.app.close()
