"""RabbitMQ's acknowledgement timeout, its queues' arguments, and its two ways to count prefetched messages."""

import os
from uuid import uuid4

import pytest
from kombu import Connection, Queue
from kombu.exceptions import ChannelError
from kombu.transport import pyamqp

from celerybus import Priority
from celerybus.celery.publisher import WakeUpMessage
from celerybus.celery.queues import NEW_EVENTS_QUEUE
from harness import RabbitMQ
from tests.conftest import server
from tests.support.scenario import note, wait_at

pytestmark = pytest.mark.slow

TIMEOUT = 5
QUORUM = {"task_create_missing_queue_type": "quorum", "broker_transport_options": {"confirm_publish": True}}
KINDS = {"classic": {}, "quorum": QUORUM, "version 4": {"as_version_4": True}}


@pytest.fixture(scope="module")
def rabbitmq():
    with server(RabbitMQ, consumer_timeout=TIMEOUT) as running:
        yield running


@pytest.fixture
def site(rabbitmq, postgres, make_site):
    with Connection(rabbitmq.url) as connection:
        for name in ("celery", NEW_EVENTS_QUEUE, *(level.queue for level in Priority)):
            Queue(name, channel=connection).delete()
    return make_site(postgres.create_database(), rabbitmq.url)


def handlers(bus):
    if bus.app.conf.get("as_version_4") and "BUS_SCENARIO" in os.environ:
        # Celery then counts for each consumer, as it does on RabbitMQ 4, and older servers obey.
        pyamqp.Transport.qos_semantics_matches_spec = lambda *_: True

    @bus.subscriber("export.wanted")
    def export(event, ctx):
        note("export")
        wait_at("export")

    @bus.subscriber("order.placed")
    def confirm(event, ctx):
        note("confirm")

    @bus.app.task(name="own", shared=False)
    def own():
        note("own")


def declared(site, name=Priority.DEFAULT.queue):
    with Connection(site.broker_url) as connection:
        try:
            return Queue(name, channel=connection).queue_declare(passive=True)
        except ChannelError:
            return None


def outlast_the_timeout(site):
    """The server's own timeout is the clock: it has passed when a message taken now has been given back."""
    with Connection(site.broker_url) as connection:
        queue = connection.SimpleQueue(f"clock-{uuid4()}")
        queue.put("tick")
        queue.get(timeout=30)
        with pytest.raises(ChannelError, match="timed out"):
            connection.drain_events(timeout=60)


@pytest.mark.parametrize(
    ("kind", "pool"), [("classic", "prefork"), ("classic", "threads"), ("quorum", "prefork"), ("version 4", "threads")]
)
def test_a_handler_outlasts_the_timeout_while_its_worker_takes_no_more_work(site, kind, pool):
    bus = site.deploy(handlers, **KINDS[kind])
    worker = site.worker("-P", pool, concurrency=1)
    bus.emit("export.wanted")
    site.wait_for_notes("export")
    outlast_the_timeout(site)
    bus.emit("order.placed")
    bus.emit("order.placed", priority=Priority.HIGH)
    site.wait_until(lambda: declared(site).message_count and declared(site, Priority.HIGH.queue).message_count)
    assert declared(site).consumer_count == 0

    site.open("export")
    site.settle()
    assert (site.outcomes("export"), site.outcomes("confirm")) == (["done"], ["done"] * 2)
    assert len(site.notes("export")) == 1
    assert "timed out" not in worker.log
    assert "Couldn't ack" not in worker.log


@pytest.mark.parametrize("flags", [("-P", "solo"), ("--prefetch-multiplier", "2")])
def test_a_worker_lives_through_a_timeout_that_it_could_not_prevent(site, flags):
    bus = site.deploy(handlers, worker_prefetch_multiplier=2)
    worker = site.worker(*flags, concurrency=1)
    bus.emit("export.wanted")
    site.wait_for_notes("export")
    bus.app.send_task("own")
    outlast_the_timeout(site)
    site.open("export")
    site.wait_for_notes("own")
    bus.emit("order.placed")
    site.settle()
    assert worker.running
    assert (len(site.notes("export")), site.outcomes("export")) == (1, ["done"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_spare_process_gets_work_of_the_level_that_fills_the_pool(site, kind):
    bus = site.deploy(handlers, **KINDS[kind])
    worker = site.worker(concurrency=2)
    bus.emit_many([("export.wanted", {})] * 2)
    site.wait_for_notes("export", 2)
    for number in (1, 2):
        bus.emit("order.placed")
        site.wait_for_notes("confirm", number)
        if number == 1:
            outlast_the_timeout(site)
    site.open("export")
    site.settle()
    assert site.outcomes() == ["done"] * 4
    assert "timed out" not in worker.log


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_worker_that_takes_no_more_work_does_again_after_a_restart_of_the_server(site, rabbitmq, kind):
    bus = site.deploy(handlers, **KINDS[kind])
    worker = site.worker(concurrency=1)
    bus.emit("export.wanted")
    site.wait_for_notes("export")
    site.wait_until(lambda: declared(site).consumer_count == 0)
    rabbitmq.restart()
    bus.emit("order.placed")
    site.wait_until(lambda: worker.log.count("Connected to amqp") == 2)
    site.open("export")
    site.settle()
    bus.emit("order.placed")
    site.settle()
    assert site.outcomes() == ["done"] * 3


@pytest.mark.parametrize("arguments", [{"task_queue_max_priority": 10}, QUORUM], ids=["max priority", "quorum"])
@pytest.mark.parametrize("known_to_emitter", [True, False])
def test_an_emitter_that_is_up_first_leaves_the_queues_arguments_to_the_workers(site, arguments, known_to_emitter):
    bus = site.deploy(handlers, **(arguments if known_to_emitter else {}))
    bus.emit("order.placed")
    publisher = bus.runtime.wake_up_sender.publisher
    publisher.announce_events(Priority.DEFAULT)
    publisher.send([WakeUpMessage("celerybus.subscriber.confirm", Priority.DEFAULT, 0)])
    assert publisher.waiting_at(Priority.DEFAULT) == 0

    site.conf |= arguments
    worker = site.worker()
    site.wait_for_notes("confirm")
    site.wait_until(lambda: (queue := declared(site, NEW_EVENTS_QUEUE)) and queue.consumer_count)
    assert publisher.waiting_at(Priority.DEFAULT) is not None
    assert "broker is away" not in worker.log


def test_the_queue_of_announcements_serves_whatever_it_was_declared_with(site):
    with Connection(site.broker_url) as connection:
        Queue(NEW_EVENTS_QUEUE, channel=connection, max_priority=3).declare()
    site.deploy(handlers)
    site.worker()
    site.wait_until(lambda: declared(site, NEW_EVENTS_QUEUE).consumer_count)
