"""What `emit` refuses, and the largest that it takes."""

import random
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from pydantic import BaseModel
from sqlalchemy import inspect, select

from celerybus import BusError
from celerybus.model import payloads
from celerybus.model.names import MAX_KEY, MAX_NAME
from celerybus.store import tables
from tests.values.strategies import Order, dicts, orders


class Placed(BaseModel):
    id: str


def test_bad_input_is_refused_by_name_before_anything_is_written(site, bus, stored):
    bus.event("order.placed")(Placed)
    names = ["", "order placed", "order.*", "order..placed", "a\n", "a" * 201, "\U00020000", None, 5]
    cases = [((name,), {}, "not a valid event name") for name in names] + [
        (("order.placed", {"id": 5}), {}, "not a valid Placed: id: Input should be a valid string"),
        (("order.placed",), {}, "id: Field required"),
        ((Placed,), {}, "not the class"),
        ((Placed(id="1"), {"id": "2"}), {}, "not both"),
        (("a.b", [1]), {}, "must have named fields"),
        (("a.b", {"file": sys.stdin}), {}, "cannot be stored"),
        *[(("a.b",), {"priority": value}, "priority must") for value in (0, 9, 2**21 + 1, "urgent", True, 50.5)],
        *[(("a.b",), {"delay": value}, "delay must") for value in (-1, "soon", datetime.now(UTC), float("nan"))],
        *[(("a.b",), {"idempotency_key": value}, "idempotency_key must") for value in ("", "k" * 501, "\0", 1.5)],
        (("a.b",), {"correlation_id": "\ud800"}, "correlation_id must"),
        (("a.b",), {"metadata": "x"}, "metadata must"),
        (("a.b",), {"metadata": {"a": "x" * 70_000}}, "metadata is larger"),
        (("a.b",), {"priorty": 10}, "Did you mean 'priority'"),
    ]
    batches = [
        ([Placed(id="1"), ("order.placed", {})], {}, "Field required"),
        (Placed(id="1"), {}, "takes a list"),
        ([Placed(id="1")], {"idempotency_key": "k"}, "not an option of emit_many"),
    ]
    with site.session() as session:
        for args, options, complaint in cases:
            with pytest.raises(BusError, match=complaint):
                bus.emit(*args, session=session, **options)
        for events, options, complaint in batches:
            with pytest.raises(BusError, match=complaint):
                bus.emit_many(events, session=session, **options)
        assert not session.in_transaction()
    assert stored() == []


def test_a_bad_setting_stops_an_emit_before_the_database_is_made(embedded):
    bus = embedded.deploy(lambda bus: None, migrate=False, bus_retension=5)
    with pytest.raises(BusError, match="Did you mean 'bus_retention'"):
        bus.emit("a.b")
    assert not inspect(embedded.engine).has_table("bus_events")


def test_the_longest_name_key_and_id_and_the_largest_payload_are_stored(site, bus, stored):
    def noise(first, length):  # which the database cannot compress
        return "".join(map(chr, random.Random(1).choices(range(first, first + 20_000), k=length)))

    name, key = noise(0x4E00, MAX_NAME), noise(0x20000, MAX_KEY)
    data = {"id": noise(0x20000, 5000), "a_id": noise(0x20000, 200), "text": "x" * 1_000_000}
    assert bus.emit(name, data, idempotency_key=key, correlation_id=key) == bus.emit(name, idempotency_key=key)
    assert stored() == [name]
    assert payloads.decode(site.rows(select(tables.events))[0].payload) == data


def test_any_accepted_payload_is_read_back_equal(site, bus):
    bus.event("order.made")(Order)

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(dicts, orders)
    def check(data, order):
        ids = bus.emit_many([("a.b", data), order], metadata=data)
        plain, declared = (site.rows(select(tables.events).where(tables.events.c.id == each))[0] for each in ids)
        assert payloads.decode(plain.payload) == payloads.decode(plain.metadata) == data
        assert bus.runtime.catalog.by_name["order.made"].read(payloads.decode(declared.payload)) == order

    check()
