"""Dramatiq, in two shapes: one message for each subscriber, or one job that calls them all."""

from typing import Any

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks import handlers, settings

config = settings.current()
one_job = config.options["one_job"]
broker: Any = RedisBroker(url=config.broker_url)  # type: ignore[no-untyped-call]
dramatiq.set_broker(broker)


def _actor(topic: str) -> Any:
    handle = handlers.SYNC[topic]

    def handle_all(number: int) -> None:
        for subscriber in range(config.topics[topic]):
            handle(subscriber, number)

    declare = dramatiq.actor(actor_name=topic, queue_name=topic, priority=0 if topic == "urgent" else 100)
    return declare(handle_all) if one_job else declare(handle)


actors = {topic: _actor(topic) for topic in config.topics}


def prepare() -> None:
    broker.client.ping()


def emit(topic: str, number: int) -> None:
    if one_job:
        actors[topic].send(number)
        return
    for subscriber in range(config.topics[topic]):
        actors[topic].send(subscriber, number)


def emit_many(topic: str, numbers: range) -> None:
    for number in numbers:  # Dramatiq has no bulk send.
        emit(topic, number)


def stored() -> float:
    return float(
        sum(
            broker.client.llen(f"dramatiq:{topic}") / (1 if one_job else subscribers)
            for topic, subscribers in config.topics.items()
        )
    )
