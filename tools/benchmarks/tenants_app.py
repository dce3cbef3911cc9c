"""The application of `benchmarks.tenants`: the comparison's, with subscribers that are partitioned by seller."""

import time

from benchmarks import settings
from benchmarks.recorder import record
from benchmarks.systems import celerybus as compared
from benchmarks.systems.celerybus import Numbered, app, bus, prepare
from benchmarks.systems.celerybus import is_empty as is_settled
from celerybus import Context, Event

__all__ = ["app", "is_settled", "prepare"]

SELLERS = 10_000


@bus.event("benchmark.listed")
class Listed(Numbered):
    seller: int


@bus.event("benchmark.imported")
class Imported(Listed):
    pass


if "listed" in compared.config.topics:

    @bus.subscriber(Listed, **compared.config.options.get("listed", {}))
    def list_product(event: Event[Listed], ctx: Context) -> None:
        record(0, event.data.number)


if "imported" in compared.config.topics:

    @bus.subscriber(Imported, partition="seller")
    def import_product(event: Event[Imported], ctx: Context) -> None:
        record(0, event.data.number)
        time.sleep(settings.SLOW_SECONDS)


def emit(topic: str, number: int) -> None:
    """An import is from a seller who has nothing else waiting."""
    if topic == "imported":
        bus.emit(Imported(number=number, seller=number))
    else:
        compared.emit(topic, number)


def emit_many(topic: str, numbers: range) -> None:
    if topic in ("listed", "imported"):
        model = Listed if topic == "listed" else Imported
        bus.emit_many([model(number=number, seller=number % SELLERS) for number in numbers])
    else:
        compared.emit_many(topic, numbers)
