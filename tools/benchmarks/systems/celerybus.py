"""celerybus, with its defaults: declared events, and the same settings for every workload."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from celery import Celery
from pydantic import BaseModel, create_model
from sqlalchemy import Engine, exists, func, select

from benchmarks import rows, settings
from benchmarks.recorder import record
from celerybus import Bus, Context, Event, Priority
from celerybus.store import tables

config = settings.current()
app = Celery("benchmark")
app.conf.update(broker_url=config.broker_url, bus_database_url=config.database_url, bus_packages=[])
bus = Bus(app)


class Numbered(BaseModel):
    number: int


def _handlers(subscriber: int) -> dict[str, Callable[..., Any]]:
    def noop(event: Event[Numbered], ctx: Context) -> None:
        record(subscriber, event.data.number)

    def insert(event: Event[Numbered], ctx: Context) -> None:
        ctx.session.execute(rows.INSERT, {"subscriber": subscriber, "number": event.data.number})
        record(subscriber, event.data.number)

    def batch(events: Sequence[Event[Numbered]], ctx: Context) -> None:
        numbers = [event.data.number for event in events]
        ctx.session.execute(rows.INSERT_MANY, {"subscriber": subscriber, "numbers": numbers})
        for number in numbers:
            record(subscriber, number)

    def slow(event: Event[Numbered], ctx: Context) -> None:
        time.sleep(settings.SLOW_SECONDS)
        record(subscriber, event.data.number)

    async def wait(event: Event[Numbered], ctx: Context) -> None:
        await asyncio.sleep(settings.WAIT_SECONDS)
        record(subscriber, event.data.number)

    return {
        "noop": noop,
        "urgent": noop,
        "quiet": noop,
        "insert": insert,
        "batch": batch,
        "slow": slow,
        "wait": wait,
    }


def declare(topic: str, base: type[Numbered] = Numbered) -> type[Numbered]:
    priority = Priority.CRITICAL if topic == "urgent" else Priority.DEFAULT
    return bus.event(f"benchmark.{topic}", priority=priority)(create_model(topic.title(), __base__=base))


# features_app.py adds the other topics.
models = {topic: declare(topic) for topic in config.topics if topic in _handlers(0)}
for topic, model in models.items():
    subscribe = bus.batch_subscriber if topic == "batch" else bus.subscriber
    for index in range(config.topics[topic]):
        subscribe(model, name=f"{topic}_{index}", **config.options.get("flow", {}))(_handlers(index)[topic])


def prepare() -> None:
    bus.migrate()


def emit(topic: str, number: int) -> None:
    bus.emit(models[topic](number=number))


def emit_many(topic: str, numbers: range) -> None:
    model = models[topic]
    bus.emit_many([model(number=number) for number in numbers])


@cache
def own_engine() -> Engine:
    return rows.connect(config.database_url)


def stored() -> int:
    with own_engine().connect() as connection:
        return connection.execute(select(func.count()).select_from(tables.events)).scalar_one()


def is_settled() -> bool:
    unfinished = exists().where(tables.deliveries.c.state == tables.State.READY.value)
    with own_engine().connect() as connection:
        return not connection.scalar(select(unfinished | exists().select_from(tables.outbox)))
