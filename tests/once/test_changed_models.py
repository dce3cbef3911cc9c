"""Deploys that change a model or a signature compatibly: sleeping runs go on, and `once` holds."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import field, make_dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from types import FunctionType
from typing import Literal
from uuid import UUID, uuid4

import pytest
from pydantic import Field, create_model

from celerybus.store import naming, tables
from tests.support.scenario import write
from tests.workflows.inline import record


def model(name="Order", **fields):
    return create_model(name, **fields)


def dataclass(*fields):
    return make_dataclass("Order", fields)


EUR = (str, "EUR")
NOTE = (str | None, None)
NOW = (datetime, Field(default_factory=lambda: datetime.now(UTC)))
CHANGES = {
    "a field more": (model(id=int, currency=EUR), model(id=int, note=NOTE, currency=EUR)),
    "a field less": (model(id=int, note=NOTE), model(id=int)),
    "another order": (model(id=int, currency=EUR), model(currency=EUR, id=int)),
    "another default": (model(id=int, currency=EUR), model(id=int, currency=(str, "USD"))),
    "a time from a factory": (model(id=int), model(id=int, at=NOW)),
    "an id from a factory": (model(id=int), model(id=int, trace=(UUID, Field(default_factory=uuid4)))),
    "a wider type": (model(id=int), model(id=Decimal)),
    "another name": (model(id=int, currency=EUR), model("Purchase", id=int, currency=EUR)),
    "a dataclass": (dataclass(("id", int)), dataclass(("id", int), ("tags", list[str], field(default_factory=list)))),
}


def charge(ctx, *orders):
    write(ctx, "charged")


def declare(bus, name, kind):
    @bus.workflow(once=True, name=name.replace(" ", "_"))
    def pay(run, orders: list[kind]):
        run.step(charge, orders, {"made here": kind(id=2)})
        run.sleep(60)

    return pay


def test_a_run_goes_on_and_stays_the_only_one_when_its_model_changes_and_changes_back(inline):
    def start_each(version, number=1):
        bus = inline.redeploy()
        kinds = {name: pair[version] for name, pair in CHANGES.items()}
        return {name: bus.start(declare(bus, name, kind), [kind(id=number)]) for name, kind in kinds.items()}

    first = start_each(0)
    inline.drain(waiting=False)
    assert start_each(1) == first
    inline.drain()
    assert {name: inline.run(run_id).error for name, run_id in first.items()} == dict.fromkeys(CHANGES)
    assert len(inline.site.effects()) == len(CHANGES)

    inline.prune()
    assert start_each(1) == start_each(0) == first
    others = start_each(1, number=2)
    assert set(others.values()).isdisjoint(first.values())
    rolled_back = start_each(0, number=2)
    assert rolled_back == others


def test_old_and_new_code_that_race_start_one_run(inline):
    kinds = CHANGES["a field more"]
    buses = [inline.bus, inline.site.deploy(lambda bus: None)]
    flows = [declare(bus, "pay", kind) for bus, kind in zip(buses, kinds, strict=True)]
    with ThreadPoolExecutor(6) as threads:
        started = threads.map(lambda n: buses[n % 2].start(flows[n % 2], [kinds[n % 2](id=n // 6)]), range(30))
        assert len(set(started)) == 5


def test_two_first_starts_that_race_record_one_workflow(production, monkeypatch):
    kind = model(id=int)
    buses = [production.deploy(lambda bus: None) for _ in range(2)]
    flows = [declare(bus, "pay", kind) for bus in buses]
    owners, overtaking = naming.owners, []

    def overtaken(*args):
        found = owners(*args)
        monkeypatch.setattr(naming, "owners", owners)
        overtaking.append(buses[1].start(flows[1], [kind(id=1)]))
        return found

    monkeypatch.setattr(naming, "owners", overtaken)
    assert [buses[0].start(flows[0], [kind(id=1)])] == overtaking
    assert len(production.rows(tables.handlers.select())) == 1


def test_once_goes_by_value_and_tells_different_calls_apart(inline):
    refund, payment = (model(name, id=int, kind=(Literal[name], name)) for name in ("A", "B"))
    ticket = model(id=(UUID, Field(default_factory=uuid4)))
    order = model(id=int, currency=EUR)
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)

    @inline.bus.workflow(once=True)
    def flow(
        run, plain=None, move: refund | payment | None = None, seat: ticket | None = None, of: order | None = None
    ): ...

    alike = [
        [{"plain": Decimal(10)}, {"plain": Decimal("10.00")}, {"plain": 10}, {"plain": 10.0}],
        [{"plain": Decimal("10.50")}, {"plain": 10.5}],
        [{"plain": Decimal(100)}],
        [{"plain": noon}, {"plain": noon.astimezone(timezone(timedelta(hours=2)))}],
        [{"of": order(id=1)}, {"of": order(id=1, currency="EUR")}, {"of": {"id": 1}, "plain": None}],
        [{"of": order(id=1, currency="USD")}],
        [{"move": refund(id=1)}],
        [{"move": payment(id=1)}],
        [{"seat": ticket()}],
        [{"seat": ticket()}],
    ]
    runs = [{inline.bus.start(flow, **call) for call in calls} for calls in alike]
    assert [len(each) for each in runs] == [1] * len(alike)
    assert len(set().union(*runs)) == len(alike)


def test_a_run_keeps_the_defaults_that_it_began_with_and_takes_those_of_new_parameters(inline):
    def before(bus):
        def bill(ctx, order_id, currency): ...

        @bus.workflow(once=True)
        def pay(run, order_id: int, currency: str = "EUR", coupon: str | None = None, gone: int = 1):
            run.step(bill, order_id, currency)
            run.sleep(60)

        return pay

    def after(bus):
        def bill(ctx, order_id, currency, express=False): ...

        @bus.workflow(once=True)
        def pay(run, order_id: int, currency: str = "USD", coupon: str = "NEW", express: bool = False):
            run.step(bill, order_id, currency, express)
            run.sleep(60)
            run.step(record, f"{currency} {coupon} {express}")

        return pay

    run_id = inline.bus.start(before(inline.bus), 1)
    inline.drain(waiting=False)
    pay = after(inline.redeploy())
    assert inline.bus.start(pay, 1) == run_id
    inline.drain()
    assert inline.site.effects() == ["EUR None False"]


def test_a_changed_value_is_still_noticed(inline):
    order, currency = model(id=int, currency=EUR), ["USD"]

    @inline.bus.workflow
    def pay(run):
        run.step(charge, order(id=1, currency=currency[0]))
        run.sleep(60)

    run_id = inline.bus.start(pay)
    inline.drain(waiting=False)
    currency[0] = "EUR"
    inline.drain()
    assert "now has other arguments" in inline.run(run_id).error


@pytest.mark.parametrize("modules", [("__main__", "__mp_main__"), ("__mp_main__", "__main__"), ("__main__", "app")])
def test_a_step_in_a_script_is_the_same_step_under_each_of_the_scripts_names(inline, modules):
    steps = [FunctionType(charge.__code__, {**globals(), "__name__": module}) for module in modules]

    @inline.bus.workflow
    def pay(run):
        run.step(steps[0])
        run.sleep(60)

    run_id = inline.bus.start(pay)
    inline.drain(waiting=False)
    del steps[0]
    inline.drain()
    assert inline.run(run_id).status == "succeeded"


_LOOP_OVER_SETS = """
from pydantic import BaseModel
from celerybus.workflows import typed

class Cart(BaseModel, frozen=True):
    skus: frozenset[str]

def step(ctx) -> tuple[set[str], Cart]: ...

skus, cart = typed.round_trip(step, typed.RETURN, (set("abcdefgh"), Cart(skus=set("ijklmnop"))))[1]
print(*skus, *cart.skus, *(skus - {"a"}), *({"z"} | skus), skus.pop(), sep="")
"""


@pytest.mark.parametrize("seed", "12")
def test_a_set_is_in_the_same_order_in_every_process(seed):
    env = os.environ | {"PYTHONHASHSEED": seed}
    printed = subprocess.run([sys.executable, "-c", _LOOP_OVER_SETS], env=env, capture_output=True, check=True).stdout
    assert printed.split() == [b"abcdefgh" + b"ijklmnop" + b"bcdefgh" + b"abcdefghz" + b"a"]


def test_a_field_that_is_added_under_a_run_keeps_the_first_value_that_its_factory_made(inline):
    def declare_with(**added):
        order = model(id=int, **added)

        def fetch(ctx) -> list[order]:
            return [order(id=2), order(id=3)]

        @inline.redeploy().workflow
        def pay(run, given: order):
            orders = [given, *run.step(fetch)]
            run.step(charge, orders)
            run.sleep(60)
            for each in orders * 2:
                run.step(record, f"{each.trace} {sorted(each.model_fields_set)}")
                run.sleep(60)

        return pay, order

    pay, order = declare_with()
    run_id = inline.bus.start(pay, order(id=1))
    inline.drain(waiting=False)
    declare_with(trace=(UUID, Field(default_factory=uuid4)))
    inline.drain()
    assert inline.run(run_id).error is None
    traces = inline.site.effects()[1:]
    assert (traces[:3], len(set(traces))) == (traces[3:], 3)
    assert all(trace.endswith(" ['id']") for trace in traces)
