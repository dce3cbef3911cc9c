"""Pools whose processes are spawned, as on macOS, and so inherit nothing."""

import signal
import sys
import textwrap
from pathlib import Path

import pytest

from harness import Process
from tests.faults.workload import assert_effects, emit_numbers, steady, worked
from tests.support.scenario import note
from tests.testing.test_dev import dev, emit_in
from tests.testing.test_init import init

as_on_a_mac = pytest.mark.parametrize("start_method", ["spawn"], indirect=True)

SCRIPT = """
import sys
from pathlib import Path
from celery import Celery
from celerybus import Bus

def make():
    app = Celery("script", broker="sqla+sqlite:///broker.db", include=["late"])
    app.conf.bus_database_url = "sqlite:///app.db"
    return app, Bus(app)
"""
LATE = """
import sys
from pathlib import Path

main = sys.modules.get("shop") or sys.modules.get("__mp_main__") or sys.modules["__main__"]

@main.bus.subscriber("order.placed")
def late(event, ctx):
    main.app.send_task("own")

@main.app.task(name="own")
def own():
    Path("done").touch()
"""


def with_everything(bus):
    steady(bus)
    bus.on_migrate(lambda connection: note("migrated"))

    @bus.job(every=0.3, max_runs=1)
    def tick(ctx):
        note("tick")


@pytest.mark.slow
def test_celerys_own_flag_spawns_a_pool_that_runs_handlers_and_ticks_and_migrates_nothing(embedded):
    site = embedded
    bus = site.deploy(with_everything)
    worker = site.worker("--pool-start-method", "spawn", "-B")
    site.wait_for_notes("tick")
    emit_numbers(bus, "work", range(5))
    site.settle()
    assert worker.stop() == 0
    assert_effects(site, worked(range(5)))
    assert worker.pid in {each["pid"] for each in site.notes("migrated")}
    assert len({each["pid"] for each in site.notes("migrated")}) == 2  # this process, and the worker's main one


@pytest.mark.slow
@as_on_a_mac
def test_a_spawned_process_is_replaced_charges_its_crash_and_ends_with_its_worker(production, start_method):
    site = production
    emit_numbers(site.deploy(steady), "hold", [1])
    worker = site.worker()
    pid = site.wait_for_notes("held")[0]["pid"]
    next(each for each in worker.family() if each.pid == pid).kill()
    pid = site.wait_for_notes("held", 2)[1]["pid"]
    assert site.outcomes() == ["crashed"]

    worker.signal(signal.SIGKILL)
    site.wait_until(lambda: pid not in worker.children(), what="the orphan to end")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["module", "script"])
def test_a_bus_from_a_factory_or_a_script_and_handlers_that_celery_imports(tmp_path, start_method, how):
    run = 'if __name__ == "__main__":\n    app.worker_main(sys.argv[1:])\n'
    (tmp_path / "factory.py").write_text(SCRIPT)
    (tmp_path / "shop.py").write_text(f"import sys\nfrom factory import make\napp, bus = make()\n{run}")
    (tmp_path / "late.py").write_text(textwrap.dedent(LATE))
    start = ["shop.py"] if how == "script" else ["-m", "celery", "-A", "shop"]
    with Process([sys.executable, *start, "worker", "-c", "1", "-l", "info", "--without-mingle"], tmp_path) as worker:
        worker.wait_for_log(" ready.", 60)
        emit_in(tmp_path, "order.placed", {})
        worker.wait_until(Path(tmp_path, "done").exists, 60)


@pytest.mark.slow
@as_on_a_mac
def test_dev_runs_a_new_project(tmp_path, start_method):
    init(tmp_path)
    with dev(tmp_path, "--no-dashboard") as running:
        running.wait_for_log(" ready.", 90)
        emit_in(tmp_path, "user.signed_up", {"id": "1", "email": "ada@example.com"})
        running.wait_for_log("'welcome' to 'ada@example.com'", 90)
        assert running.stop(number=signal.SIGINT) == 0
