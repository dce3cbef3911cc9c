"""Plain Celery: one message for each subscriber, acknowledged late."""

from typing import Any

import redis
from celery import Celery

from benchmarks import handlers, settings

config = settings.current()
app = Celery("benchmark", broker=config.broker_url)
app.conf.update(
    task_acks_late=True,
    task_ignore_result=True,
    task_queues={topic: {"routing_key": topic} for topic in config.urgent_first},
    broker_transport_options={"queue_order_strategy": "priority"},
    worker_prefetch_multiplier=1 if config.tuning == "urgent" else 4,
)
tasks = {topic: app.task(handlers.SYNC[topic], name=topic, queue=topic) for topic in config.topics}


def prepare() -> None:
    app.finalize()


def emit(topic: str, number: int, producer: Any = None) -> None:
    for subscriber in range(config.topics[topic]):
        tasks[topic].apply_async((subscriber, number), producer=producer)


def emit_many(topic: str, numbers: range) -> None:
    with app.producer_or_acquire() as producer, producer.batch():
        for number in numbers:
            emit(topic, number, producer)


def stored() -> float:
    client: Any = redis.Redis.from_url(config.broker_url)
    return float(sum(client.llen(topic) / subscribers for topic, subscribers in config.topics.items()))
