"""What a worker would do to the database, for tests that start none."""

from sqlalchemy import update

from celerybus.model.priorities import LEVELS
from celerybus.store import fan_out, indexing, processes, tables
from celerybus.store.sql import now


def fan(bus):
    with bus.runtime.database.transaction() as connection:
        while fan_out.next_batch(connection, (0, 0)).last:
            pass


def index(bus):
    indexer = indexing.Indexer(bus.runtime.database)
    while indexer.step() != indexing.PERIOD:
        pass


def appear(bus, role, levels=LEVELS):
    queues = ",".join(level.queue for level in levels) if role == "worker" else None
    with bus.runtime.database.transaction() as connection:
        processes.beat(connection, processes.Process(hash((role, queues)) % 2**31, role, "host", 1, None, queues))


def change(bus, table, *where, **values):
    with bus.runtime.database.unhurried() as connection:
        connection.execute(update(table).where(*where).values(values))


def fail_all(bus, error="Boom"):
    fan(bus)
    ready = tables.deliveries.c.state == "ready"
    change(bus, tables.deliveries, ready, state="failed", error=error, failures=3, due_at=now(-1))


def all_pages(fetch, **filters):
    page = fetch(**filters)
    items = list(page.items)
    while page.next:
        page = fetch(before=page.next, **filters)
        items += page.items
    return items
