"""Work that only looks like a repeat is done."""

from dataclasses import field, make_dataclass
from datetime import UTC, date, datetime
from itertools import count

import pytest
from pydantic import Field, create_model

from celerybus.store import tables


def test_once_tells_calls_apart_by_a_date_from_a_factory_or_a_list_that_was_appended_to(inline):
    days = (date(2030, 1, day) for day in count(1))
    report = create_model("Report", day=(date, Field(default_factory=lambda: next(days))))
    cart = create_model("Cart", id=int, items=(list[str], []))
    deposit = make_dataclass("Deposit", [("at", datetime, field(default_factory=lambda: datetime.now(UTC)))])

    @inline.bus.workflow(once=True)
    def flow(run, of: report | None = None, holding: cart | None = None, paid: deposit | None = None): ...

    filled = cart(id=1)
    filled.items.append("book")
    calls = [{"of": report()}, {"of": report()}, {"holding": cart(id=1)}, {"holding": filled}]
    calls += [{"paid": deposit(datetime(2030, 1, 1, hour, tzinfo=UTC))} for hour in (1, 2)]
    first = [inline.bus.start(flow, **call) for call in calls]
    assert len(set(first)) == len(calls)
    assert [inline.bus.start(flow, **call) for call in calls] == first
    assert next(days).day == 3  # comparing has drawn nothing from the factory


@pytest.mark.parametrize("in_model", [False, True])
def test_once_tells_two_values_apart_though_each_was_the_default_in_its_day(inline, in_model):
    def start(usual, **given):
        bus, order = inline.redeploy(), create_model("Order", currency=(str, usual))

        @bus.workflow(once=True)
        def pay(run, of: order | None = None, currency: str = usual): ...

        return bus.start(pay, order(**given)) if in_model else bus.start(pay, **given)

    euros, dollars = start("EUR", currency="EUR"), start("USD", currency="USD")
    assert euros != dollars
    assert (start("USD", currency="EUR"), start("USD", currency="USD"), start("USD")) == (euros, dollars, dollars)


def test_a_replay_starts_what_is_new_though_it_comes_first(inline):
    pairs = [
        ({"from_id": 1, "to_id": 2}, {"from_id": 2, "to_id": 1}),
        ({"order_id": 3}, {"invoice_id": 3}),
        ({"shop_id": 4, "lines": [{"id": 1}]}, {"shop_id": 4, "lines": [{"id": 2}]}),
        ({"shop_id": 5, "order_ids": [1]}, {"shop_id": 5, "order_ids": [2]}),
        ({"amount": 10.5}, {"amount": 20.5}),
    ]
    calls, started = [old for old, _ in pairs], []
    move = inline.bus.workflow(name="move")(lambda run, **named: None)
    inline.bus.subscriber("day.closed", name="settle")(
        lambda event, ctx: started.append([ctx.start(move, **call) for call in calls])
    )
    inline.deploy()
    inline.bus.emit("day.closed")
    inline.drain()
    calls[:0] = [new for _, new in pairs]
    inline.replay("settle")
    assert started[1][len(pairs) :] == started[0]
    assert inline.site.count(tables.runs) == len(set(started[1])) == len(calls)


def test_a_start_that_is_taken_for_a_replay_despite_other_arguments_is_logged(inline, caplog):
    kinds, run_ids = ["deposit"], []
    pay = inline.bus.workflow(name="pay")(lambda run, order_id, kind: None)
    inline.bus.subscriber("order.placed", name="collect")(lambda event, ctx: run_ids.append(ctx.start(pay, 1, *kinds)))
    inline.deploy()
    inline.bus.emit("order.placed")
    inline.drain()
    inline.replay("collect")
    assert "taken for a replay" not in caplog.text
    kinds[:] = ["balance"]
    inline.replay("collect")
    assert f"taken for a replay of {run_ids[0]}" in caplog.text
