"""What `status`, `health` and the dashboard say of partitions and shared limits."""

import json
import time

import pytest
from pydantic import SecretStr

from celerybus.engine.coordinator.sorter import Sorter
from celerybus.operations import Operations, status
from celerybus.store import tables
from celerybus.store.shared_limits import Waiter
from celerybus.store.sql import now
from tests.cli.running import CommandLine
from tests.dashboard.visitor import Visitor
from tests.operations.stand_ins import appear, change, fan

MARKUP = "<img src=x>[red]\x1b[2J"


def tenants(bus):
    bus.subscriber("listed", name="listed", partition="seller", partition_rate_limit="1/h")(lambda event, ctx: None)
    bus.subscriber("ordered", name="ordered", limit=bus.limit("erp", rate_limit="1/h"))(lambda event, ctx: None)
    bus.add_channel("hook", lambda notification: None, partition="to")


@pytest.fixture
def bus(site):
    return site.deploy(tenants)


def sort(bus):
    fan(bus)
    while Sorter(bus.runtime.database, bus.runtime.handlers).tidy():
        pass


def list_for(bus, *sellers):
    bus.emit_many([("listed", {"seller": seller}) for seller in sellers])
    sort(bus)


def test_the_largest_and_the_oldest_are_listed(bus):
    list_for(bus, "old")
    change(bus, tables.deliveries, due_at=now(-600))
    list_for(bus, *(f"s{size}" for size in range(2, 9) for _ in range(size)))

    found = Operations(bus).status()
    assert [(each.value, each.waiting) for each in found.partitions.largest] == [(f"s{n}", n) for n in (8, 7, 6, 5, 4)]
    assert (found.partitions.oldest[0].value, round(found.partitions.oldest[0].oldest_wait, -2)) == ("old", 600)
    assert [each.backlog.waiting for each in found.handlers if each.name == "listed"] == [36]
    assert ["s8", "listed", "8"] in [line.split()[:3] for line in CommandLine(bus)("status").stdout.splitlines()]
    overview = Visitor(bus).open("/").text
    assert "s8 subscriber listed 8" in overview.partition("Largest partitions")[2].partition("Oldest partitions")[0]
    assert "old subscriber listed 1" in overview.partition("Oldest partitions")[2]


def test_their_values_keep_secrets_and_stay_text(bus):
    bus.notify(channel="hook", to="https://shop:hunter2@example.com/hook", template="sold")
    list_for(bus, SecretStr("hunter2"), MARKUP, None)

    values = {each.value for each in Operations(bus).status().partitions.largest}
    assert values == {"https://shop:**********@example.com/hook", "**********", MARKUP, None}
    table, page = CommandLine(bus)("status").stdout, Visitor(bus).open("/")
    for shown in (table, page.response.text, CommandLine(bus)("status --json").stdout):
        assert "hunter2" not in shown
    assert "<img src=x>[red]" in table
    assert "\x1b" not in table
    assert "<img src=x>" in page.text
    assert "<img src=x>" not in page.response.text


def problems(bus):
    appear(bus, "worker")
    change(bus, tables.processes, started_at=now(-3600))
    change(bus, tables.deliveries, due_at=now(-600))
    return {(each.severity, each.code): each.message for each in Operations(bus).status().problems}


def test_partitions_that_wait_for_their_rates_are_no_stall_but_one_whose_turn_is_overdue_is(bus, monkeypatch):
    monkeypatch.setattr(status, "SECOND_LOOKS", [0])
    list_for(bus, "a", "b")
    change(bus, tables.turns, due_at=time.time() + 3000)
    ((key, message),) = problems(bus).items()
    assert key == ("warning", "slow")
    assert "its partitions wait for their rates" in message

    change(bus, tables.turns, due_at=time.time() - 100)
    assert ("error", "stalled") in problems(bus)


def test_a_handler_that_a_shared_limit_refuses_is_no_stall_while_it_keeps_asking(site, bus, monkeypatch):
    monkeypatch.setattr(status, "SECOND_LOOKS", [0])
    bus.emit("ordered")
    fan(bus)
    (delivery,) = site.deliveries()

    def asked(ago):
        return json.dumps([Waiter(delivery.handler_id, 1, 1, time.time() - ago)])

    with site.engine.begin() as connection:
        connection.execute(tables.shared_limits.insert().values(name="erp", waiters=asked(5)))
    ((key, message),) = problems(bus).items()
    assert key == ("warning", "slow")
    assert "is behind, at the limit erp" in message

    change(bus, tables.shared_limits, waiters=asked(100))
    assert ("error", "stalled") in problems(bus)
