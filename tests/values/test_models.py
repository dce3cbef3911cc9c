"""A declared event arrives equal, or is refused when it is emitted."""

import math
from collections import deque
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any

import pydantic
import pytest
from hypothesis import given
from pydantic import AfterValidator, AliasPath, BaseModel, Field, PlainSerializer, RootModel, SecretStr, create_model

from celerybus import BusError
from celerybus.model import payloads
from celerybus.model.events import Catalog
from tests.values.strategies import Status, orders


def arrived(event):
    catalog = Catalog()
    catalog.declare("thing.happened", type(event), 100)
    return catalog.by_name["thing.happened"].read(payloads.decode(catalog.pack(event, None)[3]))


def holding(kind, value):
    return create_model("Thing", x=(kind, ...)).model_validate({"x": value}, by_name=True)


class Animal(BaseModel):
    name: str


class Dog(Animal):
    tricks: int = 0


class Twin(BaseModel):
    name: str


@dataclass
class Point:
    x: Decimal


@given(orders)
def test_a_strict_model_with_aliases_unions_enums_and_nested_models_arrives_equal(order):
    assert arrived(order) == order


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Annotated[int, Field(validation_alias=AliasPath("a", 0), serialization_alias="b")], 1),
        (Annotated[Status, Field(strict=True)], Status.PAID),
        (Annotated[str, AfterValidator(str.lower)], "ADA"),
        (Annotated[date, PlainSerializer(date.isoformat)], date(2026, 1, 2)),
        (Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")], "hunter2"),
        (pydantic.Secret[int], 7),
        (pydantic.Secret[str], "hunter2"),
        (pydantic.Base64Bytes, b"YWRh"),
        (pydantic.Json[list[int]], "[1]"),
        (pydantic.HttpUrl, "https://example.com/a"),
        (RootModel[list[int]], [1, 2]),
        (Animal | Dog, Dog(name="Rex", tricks=2)),
        (Point, Point(Decimal("1.10"))),
        (deque[int], [1]),
        (set[Status], {Status.OPEN}),
        (dict[Status, Path], {Status.OPEN: "/a"}),
        (IPv4Address, "192.0.2.1"),
        (complex, 1 + 2j),
    ],
)
def test_a_field_that_can_make_the_trip_arrives_equal(kind, value):
    event = holding(kind, value)
    assert arrived(event) == event


@pytest.mark.parametrize(
    ("kind", "value", "where"),
    [
        (Annotated[int, AfterValidator(lambda x: x * 100)], 5, "x"),
        (Annotated[float, PlainSerializer(round)], 1.5, "x"),
        (Annotated[int, Field(exclude=True, default=0)], 5, "x"),
        (Annotated[SecretStr, PlainSerializer(str)], "hunter2", "x"),
        (list[Animal], [Animal(name="Tom"), Dog(name="Rex")], "x.1"),
        (Animal | Twin, Twin(name="Tom"), "x"),
        (Status | str, Status.PAID, "x"),
        (dict[str, Any], {"deep": Status.PAID}, "x.deep"),
    ],
)
def test_a_field_that_would_change_on_the_way_is_refused_by_name(kind, value, where):
    event = create_model("Thing", x=kind).model_validate({"x": value})
    with pytest.raises(BusError, match=rf"would not arrive as it was sent: {where} changes") as refusal:
        arrived(event)
    assert "hunter2" not in str(refusal.value)


def test_a_serializer_that_would_store_a_secret_as_plain_text_is_refused():
    with pytest.raises(BusError, match="store a secret unmarked"):
        arrived(holding(list[Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)]], ["hunter2"]))


def test_extras_arrive_and_private_computed_and_cached_values_are_no_obstacle():
    class Reading(BaseModel, extra="allow"):
        value: float
        _seen: bool = False

        @pydantic.computed_field
        def double(self) -> float:
            return self.value * 2

        @cached_property
        def label(self):
            return "cached"

    event = Reading(value=math.nan, unit=Decimal(1))
    event._seen = bool(event.label)
    back = arrived(event)
    assert math.isnan(back.value)
    assert back.model_extra == {"unit": Decimal(1)}


def test_a_root_model_arrives_if_it_has_named_fields():
    assert arrived(RootModel[dict[str, Decimal]]({"a": 1})).root == {"a": Decimal(1)}
    with pytest.raises(BusError, match="must have named fields"):
        arrived(RootModel[list[int]]([1]))


def test_an_instance_that_was_changed_or_built_unchecked_is_refused_without_its_values():
    changed = Dog(name="Rex")
    changed.tricks = "hunter2"
    for event, complaint in ((changed, "tricks: Input should be"), (Dog.model_construct(), "name: Field required")):
        with pytest.raises(BusError, match=complaint) as refusal:
            arrived(event)
        assert "hunter2" not in str(refusal.value)


def test_a_validator_that_crashes_gives_a_bus_error():
    catalog = Catalog()
    catalog.declare("thing.happened", create_model("Thing", x=Annotated[int, AfterValidator(len)]), 100)
    with pytest.raises(BusError, match="not a valid Thing: TypeError"):
        catalog.pack("thing.happened", {"x": 1})


def test_a_name_or_a_model_is_declared_once():
    catalog = Catalog()
    catalog.declare("animal.seen", Animal, 100)
    for name, model in (("animal.seen", Twin), ("animal.lost", Animal)):
        with pytest.raises(BusError, match=r"Animal is already declared as 'animal\.seen'"):
            catalog.declare(name, model, 100)
    with pytest.raises(BusError, match="Dog is not a declared event"):
        catalog.pack(Dog(name="Rex"), None)
    with pytest.raises(BusError, match="on a pydantic model"):
        catalog.declare("point.moved", Point, 100)
