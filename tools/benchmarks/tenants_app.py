"""The application of `benchmarks.tenants`: the comparison's, with subscribers that are partitioned by seller."""

import time
from typing import Any

from pydantic import create_model
from sqlalchemy import exists, func, select

from benchmarks import settings
from benchmarks.recorder import record
from benchmarks.systems import celerybus as compared
from benchmarks.systems.celerybus import Numbered, app, bus, prepare
from celerybus import Context, Event
from celerybus.store import tables

__all__ = ["app", "prepare"]

SELLERS = 10_000
OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "partitioned": {"partition": "seller"},
    "imported": {"partition": "seller"},
    "rationed": {"partition": "seller", "partition_rate_limit": "1/h"},
}


class OfSeller(Numbered):
    seller: int


def noop(event: Event[OfSeller], ctx: Context) -> None:
    record(0, event.data.number)


def slow(event: Event[OfSeller], ctx: Context) -> None:
    record(0, event.data.number)
    time.sleep(settings.SLOW_SECONDS)


models = {
    topic: bus.event(f"benchmark.{topic}")(create_model(topic.title(), __base__=OfSeller))
    for topic in compared.config.topics
    if topic in OPTIONS
}
for topic, model in models.items():
    bus.subscriber(model, name=topic, **OPTIONS[topic])(slow if topic == "imported" else noop)


def _event(topic: str, number: int) -> OfSeller:
    """The drains' sellers come round again. Any other event is from a seller of its own."""
    return models[topic](number=number, seller=number % SELLERS if topic in ("plain", "partitioned") else number)


def emit(topic: str, number: int) -> None:
    if topic in models:
        bus.emit(_event(topic, number))
    else:
        compared.emit(topic, number)


def emit_many(topic: str, numbers: range) -> None:
    bus.emit_many([_event(topic, number) for number in numbers])


def is_settled() -> bool:
    """All is recorded, and only throttled partitions have work left."""
    due_turns = exists().where(tables.turns.c.due_at <= func.date_part("epoch", func.now()))
    with compared.own_engine().connect() as connection:
        return compared.is_settled() and not connection.scalar(select(due_turns))
