"""The application whose beat `benchmarks.schedules` runs."""

import os

from celery import Celery

from celerybus import Bus


def make_bus(database_url: str, broker_url: str) -> Bus:
    made = Celery("schedules", set_as_current=False)
    made.conf.update(broker_url=broker_url, bus_database_url=database_url)
    return Bus(made)


if "BENCHMARK_DATABASE" in os.environ:
    app = make_bus(os.environ["BENCHMARK_DATABASE"], os.environ["BENCHMARK_BROKER"]).app
