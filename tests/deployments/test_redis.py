"""Celery's remote control and events on Redis, and Redis Cluster."""

from datetime import timedelta

import pytest

from celerybus import Priority
from celerybus.store import tables
from harness import Redis, wait_until
from harness.waiting import free_port
from tests.conftest import server
from tests.support.scenario import note, wait_at

pytestmark = pytest.mark.slow
TASK = "celerybus.subscriber.export"


def handlers(bus):
    bus.app.conf.update(bus_retention=timedelta(days=1), bus_autoretry_for=[OSError])

    @bus.subscriber("export.wanted")
    def export(event, ctx):
        note("export")
        wait_at("export")


def test_a_worker_answers_every_inspection_and_obeys_remote_control(production):
    site, bus = production, production.deploy(handlers, broker_transport_options={"queue_order_strategy": "sorted"})
    worker = site.worker("-E")
    bus.emit("export.wanted")
    site.wait_for_notes("export")

    def ask(command, **arguments):
        [reply] = bus.app.control.broadcast(command, arguments, reply=True, limit=1, timeout=30)
        [answer] = reply.values()
        assert "error" not in answer, command
        return answer

    assert ask("stats")["broker"]["transport_options"] == {"queue_order_strategy": "sorted"}
    assert [each["name"] for each in ask("active")] == [TASK]
    assert TASK in ask("registered")
    assert {level.queue for level in Priority} < {each["name"] for each in ask("active_queues")}
    assert site.database_url not in str([ask("conf"), ask("report")])
    for command in ("ping", "clock", "reserved", "scheduled", "revoked", "enable_events", "pool_grow"):
        ask(command)
    ask("cancel_consumer", queue=Priority.DEFAULT.queue)
    ask("add_consumer", queue=Priority.DEFAULT.queue)
    ask("rate_limit", task_name=TASK, rate_limit="100/s")
    site.open("export")
    site.settle()

    with bus.app.connection() as connection:
        seen = []

        def hear(event):
            if not seen:
                bus.emit("export.wanted")
            seen.append(event)
            receiver.should_stop |= event["type"] == "task-received"

        receiver = bus.app.events.Receiver(connection, handlers={"*": hear})
        receiver.capture(timeout=30)
    assert [event["name"] for event in seen if event["type"] == "task-received"] == [TASK]
    site.settle()
    assert site.outcomes() == ["done"] * 2
    assert "Error" not in worker.log


@pytest.fixture(scope="module")
def cluster():
    with server(Redis, "--cluster-enabled", "yes", "--cluster-port", str(free_port())) as node, node.client() as client:
        client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16_383)
        wait_until(lambda: client.cluster("info")["cluster_state"] == "ok", 30, "the cluster to be up")
        yield node


@pytest.mark.parametrize("database", ["0", "1"])
def test_a_worker_refuses_a_cluster_by_name_and_an_emitter_loses_nothing(cluster, make_site, tmp_path, database):
    site = make_site(f"sqlite:///{tmp_path}/shop.db", cluster.url.removesuffix("0") + database)
    event_id = site.deploy(handlers).emit("export.wanted")
    worker = site.worker(ready=False)
    site.wait_until(lambda: not worker.running)
    assert "The broker is a Redis Cluster" in worker.log
    assert " ready." not in worker.log
    assert [event.id for event in site.rows(tables.events.select())] == [event_id]


def test_a_cluster_serves_when_a_hash_tag_keeps_the_keys_on_one_node(cluster, make_site, tmp_path):
    site = make_site(f"sqlite:///{tmp_path}/shop.db", cluster.url)
    site.deploy(handlers, broker_transport_options={"global_keyprefix": "{shop}"}).emit("export.wanted")
    site.open("export")
    site.worker()
    site.settle()
    assert site.outcomes() == ["done"]
