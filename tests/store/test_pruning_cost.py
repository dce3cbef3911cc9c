"""Pruning holds little in memory, and does not go through the keys that it keeps."""

import tracemalloc

from celerybus.store import pruning, tables
from celerybus.store.sql import clock
from tests.workflows.inline import inline

__all__ = ["inline"]


def test_large_payloads_are_not_read_all_at_once(inline):
    for number in range(40):
        inline.bus.emit("file.uploaded", {"id": number, "content": "x" * 1_000_000})
    inline.drain()
    tracemalloc.start()
    try:
        inline.prune()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12_000_000
    assert inline.site.count(tables.events) == inline.site.count(tables.references) == 0


def test_a_pass_takes_as_many_transactions_with_kept_keys_as_without(inline, monkeypatch):
    bus = inline.bus
    bus.add_channel("push", lambda notification: None)
    pay = bus.workflow(once=True, name="pay")(lambda run, order_id: None)
    monkeypatch.setattr(pruning, "BATCH", 2)

    def transactions():
        return len(list(pruning.prune(bus.runtime.database, 1)))

    without = transactions()
    for number in range(6):
        bus.start(pay, number)
        bus.notify(to="ada", channel="push", template="once", resource_id=number, once=True)
        bus.notify(to="ada", channel="push", template="daily", resource_id=number, once_per=86_400)
    inline.drain()
    inline.prune()
    assert (transactions(), inline.site.count(tables.runs), len(bus.notifications())) == (without, 6, 12)
    clock.offset += 86_400
    inline.prune()
    assert [each.template for each in bus.notifications()] == ["once"] * 6
