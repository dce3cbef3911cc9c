"""Declaring subscribers, and finding them in `bus_packages`."""

import sys

import pytest
from pydantic import BaseModel

from celerybus import BusError
from harness import celery_worker
from tests.support.scenario import make_bus

APP = """
from celery import Celery
from celerybus import Bus

app = Celery("found", set_as_current=False)
app.conf.update(broker_url={site.broker_url!r}, bus_database_url={site.database_url!r}, bus_packages="found_handlers")
bus = Bus(app)
"""
SUBSCRIBER = """
from found_app import bus

@bus.subscriber("order.placed"{options})
def {name}(event, ctx): ...
"""


@pytest.fixture
def project(embedded, monkeypatch):
    """Writes an application, and imports it in this process."""

    def write(files):
        (embedded.folder / "found_app.py").write_text(APP.format(site=embedded))
        for path, source in files.items():
            path = embedded.folder / "found_handlers" / path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        monkeypatch.syspath_prepend(embedded.folder)
        return __import__("found_app").bus

    yield write
    sys.modules["found_app"].bus.runtime.close()
    for name in [name for name in sys.modules if name.startswith("found_")]:
        del sys.modules[name]


def subscriber(name, options=""):
    return SUBSCRIBER.format(name=name, options=options)


def start_worker(site):
    return site.keep(celery_worker("found_app", site.folder, {"PYTHONPATH": str(site.folder)}, "-P", "solo"))


def test_an_emit_imports_no_subscriber_and_the_first_worker_finds_them_all_and_delivers_it(embedded, project):
    files = {"mail.py": subscriber("mail"), "deep/er/sync-erp.py": subscriber("erp"), "notes.txt": "", ".#a.py": "!"}
    project(files).emit("order.placed")
    assert not [name for name in sys.modules if name.startswith("found_handlers")]
    start_worker(embedded)
    embedded.settle()
    assert sorted((row.name, row.outcome) for row in embedded.attempts()) == [("erp", "done"), ("mail", "done")]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import no_such_library", "Cannot import found_handlers.b, which bus_packages covers: ModuleNotFoundError"),
        (subscriber("mail"), "Two subscribers are named 'mail': found_handlers.a.mail and found_handlers.b.mail"),
        (subscriber("erp", ", max_retry=1"), "In found_handlers.b: 'max_retry' is not an option of a subscriber"),
    ],
    ids=["broken", "duplicate", "misspelt"],
)
def test_a_mistake_in_a_module_stops_migrate_and_the_worker(embedded, project, source, complaint):
    bus = project({"a.py": subscriber("mail"), "b.py": source})
    with pytest.raises(BusError, match=complaint):
        bus.migrate()
    worker = start_worker(embedded)
    assert worker.wait(timeout=90) != 0
    assert complaint in worker.log


class Placed(BaseModel):
    order_id: str


def handle(event, ctx): ...


def generate(event, ctx):
    yield


async def awaited(argument=None): ...


@pytest.mark.parametrize(
    ("declare", "complaint"),
    [
        (lambda bus: bus.subscriber(handle), "needs its arguments in parentheses"),
        (lambda bus: bus.subscriber("order*")(handle), "not a valid event name or pattern"),
        (lambda bus: bus.subscriber([])(handle), "at least one event"),
        (lambda bus: bus.subscriber(BaseModel)(handle), "not a declared event"),
        (lambda bus: bus.subscriber("a", name="one")(lambda event: None), r"must take \(event, ctx\)"),
        (lambda bus: bus.subscriber("a")(generate), "must not be a generator"),
        (lambda bus: bus.subscriber("a", retry_backof=1)(handle), "Did you mean 'retry_backoff'"),
        (lambda bus: bus.subscriber("a", priority=1)(handle), "priority must"),
        (lambda bus: bus.subscriber("a", rate_limit="1__0/s")(handle), "rate_limit must"),
        (lambda bus: bus.subscriber("a", debounce=5, debounce_max=1)(handle), "debounce_max"),
        (lambda bus: bus.subscriber(["a", "b"], key={"a": "id"})(handle), "no field for 'b'"),
        (lambda bus: bus.subscriber(Placed, key="orderid")(handle), "Did you mean 'order_id'"),
        (lambda bus: bus.batch_subscriber("a", size=0)(handle), "size must"),
        (lambda bus: bus.provide(Placed, Placed(order_id="1")), "must be callable"),
        (lambda bus: bus.provide(Placed, awaited), "must not be `async def`"),
        (lambda bus: bus.on_failure(awaited), "must not be `async def`"),
    ],
)
def test_a_bad_declaration_is_refused_with_its_cause(declare, complaint):
    def scenario(bus):
        bus.event("order.placed")(Placed)
        declare(bus)
        bus.runtime.discover()

    with pytest.raises(BusError, match=complaint):
        make_bus(scenario, {})
