"""The application of `benchmarks.features`: the comparison's, with a topic for each feature."""

import threading

from sqlalchemy import select
from sqlalchemy.orm import Session

from benchmarks import rows
from benchmarks.recorder import record
from benchmarks.systems.celerybus import (
    Numbered,
    aemit,
    app,
    bus,
    config,
    declare,
    emit,
    emit_many,
    is_settled,
    models,
    own_engine,
    prepare,
    stored,
)
from celerybus import Context, Event, JobContext, Notification, Run

__all__ = ["aemit", "app", "emit", "emit_many", "is_settled", "prepare", "stored"]


def emit_in_transaction(topic: str, number: int) -> None:
    with Session(own_engine()) as session, session.begin():
        session.execute(rows.INSERT, {"subscriber": 0, "number": number})
        bus.emit(models[topic](number=number), session=session)


def transaction_alone(topic: str, number: int) -> None:
    rows.insert_and_commit(own_engine(), 0, number)


if "hanging" in config.topics:
    models["hanging"] = declare("hanging")

    @bus.subscriber(models["hanging"])
    def hang(event: Event[Numbered], ctx: Context) -> None:
        record(0, event.data.number)
        threading.Event().wait()


if "send" in config.topics:
    models["send"] = declare("send")

    @bus.subscriber(models["send"])
    def notify(event: Event[Numbered], ctx: Context) -> None:
        number = event.data.number
        ctx.notify(to=f"{number}@example.com", channel="tally", template="receipt", data={"number": number})

    @bus.channel("tally")
    def send(notification: Notification) -> None:
        record(0, notification.data["number"])


if "workflow" in config.topics:
    models["workflow"] = declare("workflow")

    def count_up(ctx: Context, count: int) -> int:
        return count + 1

    def finish(ctx: Context, number: int, count: int) -> None:
        if count + 1 == config.options["steps"]:
            record(0, number)

    @bus.workflow()
    def take_steps(run: Run, number: int) -> None:
        count = 0
        for _ in range(config.options["steps"] - 1):
            count = run.step(count_up, count)
        run.step(finish, number, count)

    @bus.subscriber(models["workflow"])
    def start_run(event: Event[Numbered], ctx: Context) -> None:
        ctx.start(take_steps, event.data.number)


if config.options.get("pages"):

    @bus.job(every=1, max_runs=1)
    def walk_items(ctx: JobContext) -> None:
        record(0, -1)
        walked = sum(len(page) for page in ctx.pages(select(rows.Item)))
        record(walked, -1)
