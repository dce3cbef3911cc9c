"""Taskiq on Redis streams: one message for each subscriber."""

import asyncio

from redis.asyncio import Redis
from taskiq_redis import RedisStreamBroker

from benchmarks import handlers, settings

config = settings.current()
first, *others = config.urgent_first
broker = RedisStreamBroker(
    config.broker_url,
    queue_name=first,
    additional_streams=dict.fromkeys(others, ">"),
    xread_count=1 if config.tuning == "urgent" else 100,
    max_connection_pool_size=400,
    socket_timeout=None,  # The rig freezes the workers while it loads a backlog.
)
_handlers = handlers.asynchronous()
tasks = {topic: broker.register_task(_handlers[topic], topic, queue_name=topic) for topic in config.topics}


async def prepare() -> None:
    await broker.startup()


async def emit(topic: str, number: int) -> None:
    for subscriber in range(config.topics[topic]):
        await tasks[topic].kiq(subscriber, number)


async def emit_many(topic: str, numbers: range) -> None:
    await asyncio.gather(*(emit(topic, number) for number in numbers))  # Taskiq has no bulk send.


async def stored() -> float:
    async with Redis.from_url(config.broker_url) as client:
        return float(sum([await client.xlen(topic) / count for topic, count in config.topics.items()]))
