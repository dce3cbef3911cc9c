"""The collector, on work done by the children of a real prefork worker."""

import re
import sys
import time

import httpx
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from celerybus import BusError, PermanentError, Priority
from celerybus.metrics import BusCollector, serve
from celerybus.metrics.listening import listen
from celerybus.operations import Operations
from harness import Process
from tests.support.scenario import note, wait_at

SERVE = "from celerybus.metrics import serve; from tests.support.app import bus; serve(bus, port=0)"


def counted(bus):
    @bus.subscriber("order.placed", priority=Priority.HIGH)
    def confirm(event, ctx):
        note("started")
        wait_at("go")
        time.sleep(0.03)
        if event.data["id"] == 0:
            raise PermanentError


@pytest.mark.slow
def test_the_metrics_sum_all_processes_and_outlive_them(site):
    bus = site.deploy(counted)
    registry = CollectorRegistry(auto_describe=True)
    registry.register(BusCollector(bus))

    def value(name, **labels):
        return registry.get_sample_value(f"celerybus_{name}", labels)

    def of_confirm(name, **labels):
        return value(name, kind="subscriber", handler="confirm", **labels)

    bus.emit_many([("order.placed", {"id": number}) for number in range(10)])
    assert of_confirm("attempts_total", outcome="failed") == 0
    assert (value("level_waiting", level="default"), value("processes", role="worker")) == (10, 0)
    assert value("level_oldest_wait_seconds", level="default") > 0
    assert value("problems", code="no-worker") == 1

    worker = site.worker(concurrency=2)
    site.wait_until(lambda: len({each["pid"] for each in site.notes("started")}) == 2)
    site.wait_until(lambda: of_confirm("deliveries", state="running") == 2)
    assert of_confirm("deliveries", state="waiting") == value("level_waiting", level="high") == 8
    assert of_confirm("oldest_wait_seconds") > 0
    assert value("processes", role="worker") == value("level_workers", level="high") == 1

    site.open("go")
    site.settle()
    worker.stop()
    Operations(bus).prune(0)
    assert [of_confirm("attempts_total", outcome=outcome) for outcome in ("done", "failed")] == [9, 1]
    assert (of_confirm("deliveries", state="failed"), of_confirm("oldest_wait_seconds")) == (1, 0)
    assert [of_confirm("attempt_duration_seconds_bucket", le=le) for le in ("0.025", "300.0", "+Inf")] == [0, 10, 10]
    assert of_confirm("attempt_duration_seconds_sum") >= 0.3
    assert value("wait_seconds_count", level="high") == 10


def test_serve_answers_a_scrape_on_loopback(embedded):
    embedded.deploy(counted).emit("order.placed", {"id": 1})
    server = embedded.keep(Process([sys.executable, "-c", SERVE], embedded.folder, embedded.env).start())
    address = server.wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+/metrics", server.log), 60)[0]
    text = httpx.get(address, trust_env=False, timeout=60).text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert sum(sample.value for sample in families["celerybus_level_waiting"].samples) == 1


def test_a_port_in_use_is_a_plain_error(embedded):
    with listen("127.0.0.1", 0) as taken, pytest.raises(BusError, match=r"port \d+: Address already in use\.$"):
        serve(embedded.deploy(counted), port=taken.getsockname()[1])
