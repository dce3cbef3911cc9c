"""The same handler on each library, and how a request hands it work. `serve` is the producer."""

import json
import statistics
import sys
import time
from collections.abc import Callable

from celery import Celery
from django.apps import apps
from django.core.management import call_command
from django.db import transaction

from benchmarks.django_orm.settings import GIVEN


def insert(number: int) -> None:
    apps.get_model("django_orm", "Row").objects.create(number=number)


def _celery_app() -> Celery:
    made = Celery("benchmark", broker=GIVEN["broker_url"])
    made.conf.update(task_acks_late=True, task_ignore_result=True)
    return made


send: Callable[[int], object]
if GIVEN["library"] == "celerybus":
    from celerybus import Bus, Context, Event

    app = _celery_app()
    bus = Bus(app)

    @bus.subscriber("row.wanted", threads=GIVEN["threads"])
    def on_event(event: Event[dict], ctx: Context) -> None:
        insert(event.data["number"])

    def send(number: int) -> None:
        bus.emit("row.wanted", {"number": number})

    def send_many(numbers: range) -> None:
        bus.emit_many(("row.wanted", {"number": number}) for number in numbers)

elif GIVEN["library"] == "celery":
    app = _celery_app()
    if GIVEN["keeps_connections"]:
        app.conf["CELERY_DB_REUSE_MAX"] = 1_000_000
    task = app.task(insert, name="insert")

    def send(number: int) -> None:
        task.delay_on_commit(number)

    def send_many(numbers: range) -> None:
        with app.producer_or_acquire() as producer, producer.batch():
            for number in numbers:
                task.apply_async([number], producer=producer)

else:
    from procrastinate.contrib.django import app as queue

    job = queue.task(insert, name="insert")

    def send(number: int) -> None:
        job.defer(number=number)

    def send_many(numbers: range) -> None:
        job.batch_defer(*({"number": number} for number in numbers))


def time_requests(count: int) -> dict[str, float]:
    """The median microseconds of a transaction with one insert, and what sending adds to that. They take turns."""
    times: dict[bool, list[float]] = {False: [], True: []}
    for number in range(2 * count):
        sends, began = bool(number % 2), time.perf_counter()
        with transaction.atomic():
            insert(-1)
            if sends:
                send(number)
        times[sends].append(time.perf_counter() - began)
    without, with_it = (statistics.median(times[sends]) * 1e6 for sends in (False, True))
    return {"transaction_us": without, "added_us": with_it - without}


def serve() -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(send_many(range(*arguments)) if function == "send" else time_requests(*arguments)), flush=True)
