"""celerybus, with declared events and its defaults, but for `threads=` where a workload fixes them for all."""

import asyncio
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from celery import Celery
from pydantic import BaseModel, create_model
from sqlalchemy import ColumnElement, Engine, exists, func, select
from sqlalchemy.orm import Session

from benchmarks import rows, settings
from benchmarks.recorder import record, record_at_once
from celerybus import Bus, Context, Event, Priority, Run
from celerybus.store import tables

config = settings.current()
app = Celery("benchmark")
app.conf.update(broker_url=config.broker_url, bus_database_url=config.database_url, bus_packages=[])
bus = Bus(app)
wait_seconds = config.wait_seconds
threads: dict[str, Any] = {"threads": config.threads} if (config.threads or 1) > 1 else {}


class Numbered(BaseModel):
    number: int


class InOneShop(Numbered):
    shop: int = 1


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

    def wait(event: Event[Numbered], ctx: Context) -> None:
        time.sleep(wait_seconds)
        record(subscriber, event.data.number)

    def call(event: Event[Numbered], ctx: Context) -> None:
        record_at_once(subscriber, event.data.number)
        if wait_seconds:
            time.sleep(wait_seconds)

    async def async_wait(event: Event[Numbered], ctx: Context) -> None:
        await asyncio.sleep(settings.ASYNC_WAIT_SECONDS)
        record(subscriber, event.data.number)

    return {
        "noop": noop,
        "urgent": noop,
        "quiet": noop,
        "insert": insert,
        "batch": batch,
        "slow": slow,
        "wait": wait,
        "call": call,
        "one_key": noop,
        "async_wait": async_wait,
    }


def declare(topic: str) -> type[Numbered]:
    base = InOneShop if topic == "one_key" else Numbered
    priority = Priority.CRITICAL if topic == "urgent" else Priority.DEFAULT
    return bus.event(f"benchmark.{topic}", priority=priority)(create_model(topic.title(), __base__=base))


# features_app.py adds the other topics.
models = {topic: declare(topic) for topic in config.topics if topic in _handlers(0)}
for topic, model in models.items():
    subscribe = bus.batch_subscriber if topic == "batch" else bus.subscriber
    for index in range(config.topics[topic]):
        subscribe(model, name=f"{topic}_{index}", **threads, **config.options.get("flow", {}))(_handlers(index)[topic])


def insert_row(ctx: Context, step: int, number: int) -> None:
    ctx.session.execute(rows.INSERT, {"subscriber": step, "number": number})


if "steps" in config.topics:

    @bus.workflow(**threads)
    def insert_rows(run: Run, number: int) -> None:
        for step in range(settings.STEPS):
            run.step(insert_row, step, number)
        record(0, number)


if "webhook" in config.topics:
    from celerybus.channels import WebhookChannel

    bus.add_channel("webhook", WebhookChannel(config.options["url"], secret=b64encode(bytes(32)).decode()))


def prepare() -> None:
    bus.migrate()


def emit(topic: str, number: int) -> None:
    bus.emit(models[topic](number=number))


async def aemit(topic: str, number: int) -> None:
    await bus.aemit(models[topic](number=number))


def _start(number: int, session: Session) -> None:
    bus.start(insert_rows, number, session=session)


def _notify(number: int, session: Session) -> None:
    bus.notify(to=str(number), channel="webhook", template="order.placed", data={"number": number}, session=session)


def emit_many(topic: str, numbers: range) -> None:
    if model := models.get(topic):
        bus.emit_many([model(number=number) for number in numbers])
        return
    write = {"steps": _start, "webhook": _notify}[topic]
    with Session(own_engine()) as session, session.begin():
        for number in numbers:
            write(number, session)


@cache
def own_engine() -> Engine:
    return rows.connect(config.database_url)


def stored() -> int:
    with own_engine().connect() as connection:
        return connection.execute(select(func.count()).select_from(tables.events)).scalar_one()


def _has_no_deliveries(*conditions: ColumnElement[bool]) -> bool:
    deliveries = exists().select_from(tables.deliveries).where(*conditions)
    with own_engine().connect() as connection:
        return not connection.scalar(select(deliveries | exists().select_from(tables.outbox)))


def is_settled() -> bool:
    return _has_no_deliveries(tables.deliveries.c.state == tables.State.READY.value)


def is_empty() -> bool:
    return _has_no_deliveries()
