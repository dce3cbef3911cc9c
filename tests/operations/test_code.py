"""The checks and the catalog, which need no server."""

import json
import os
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import pytest
from jsonschema import Draft7Validator
from pydantic import BaseModel, Field, SecretStr

from celerybus import Event
from celerybus.channels import ConsoleChannel
from celerybus.operations import asyncapi, catalog, checks
from tests.support.scenario import make_bus


class Ref(BaseModel):
    id: str


class BrandCreated(Ref):
    """A seller has made a brand."""


class Card(BaseModel):
    kind: Literal["card"]


class Cash(BaseModel):
    kind: Literal["cash"]


class Paid(BaseModel):
    amount: Decimal = Field(gt=0)
    at: datetime
    how: Card | Cash = Field(discriminator="kind")
    place: tuple[float, str]
    token: SecretStr = "hunter2"
    refund_of: "Paid | None" = None


@pytest.fixture
def bus():
    made = make_bus(lambda bus: None, {})
    made.event("brand.created")(BrandCreated)
    made.event("zahlung:/geprüft")(Paid)
    return made


def subscribe(bus, events, annotation=None, **options):
    def handler(event, ctx): ...

    handler.__annotations__ = {"ctx": "OnlyForTypeCheckers", **({"event": annotation} if annotation else {})}
    bus.subscriber(events, **options)(handler)


@pytest.mark.parametrize(
    ("events", "annotation", "expected"),
    [
        ("brand.craeted", None, "nothing declares. Did you mean 'brand.created'?"),
        ("brand.craeted", Event[dict[str, Any]], "Did you mean 'brand.created'?"),
        ("brnd.*", None, "matches no declared event"),
        (BrandCreated, Event[Paid], "typed for Paid, but 'brand.created' carries BrandCreated"),
        (BrandCreated, "Event[Paid]", "typed for Paid"),
        (BrandCreated, Sequence[Event[Paid]], "typed for Paid"),
        (BrandCreated, Event[dict], "typed for dict"),
        ("*", Event[Ref], "carries Paid"),
    ],
)
def test_a_wrong_name_or_payload_type_is_found(bus, events, annotation, expected):
    subscribe(bus, events, annotation)
    [problem] = checks.check(bus)
    assert expected in problem.message


@pytest.mark.parametrize(
    ("events", "annotation"),
    [
        (BrandCreated, None),
        (BrandCreated, Event[Ref]),
        ("*", Event[Any]),
        ("*", Event),
        ("*", Event[BrandCreated | Paid]),
        ("*", Event[BrandCreated] | Event[Paid]),
        ("wishlist.shared", Event[dict[str, Any]]),
    ],
)
def test_sound_subscribers_pass(bus, events, annotation):
    subscribe(bus, events, annotation)
    assert checks.check(bus) == []


def test_every_problem_is_told_at_once(bus, tmp_path):
    (tmp_path / "hello.subject.txt").write_text("Hello")
    (tmp_path / "hello.txt").write_text("{% if %}")
    bus.app.conf.bus_packages = ["no_such_package"]
    bus.add_channel("email", ConsoleChannel(templates=tmp_path))
    subscribe(bus, BrandCreated, name="one", key="ident")
    subscribe(bus, "legacy.thing", Event[Ref], name="two")
    assert [each.code for each in checks.check(bus)] == ["import", "template", "options", "undeclared"]
    assert checks.check(bus, ["legacy.*"])[-1].message.endswith("is not declared and carries a dict.")


def test_the_catalog_gives_each_event_its_schema_and_subscribers(bus):
    subscribe(bus, "*", name="audit")
    subscribe(bus, ["brand.*", "legacy.thing"], name="index")
    brand, legacy, paid = catalog.entries(bus)
    assert (brand.subscribers, brand.schema["required"]) == (["audit", "index"], ["id"])
    assert (legacy.name, legacy.schema, paid.subscribers) == ("legacy.thing", None, ["audit"])
    assert "hunter2" not in repr(paid)


def test_the_asyncapi_document_describes_payloads_and_has_no_loose_reference(bus):
    subscribe(bus, ["*", "legacy.thing"])
    document = asyncapi.document(bus)

    def follow(node):
        for part in node["$ref"].split("/")[1:]:
            node = (document if "$ref" in node and part in document else node)[part]
        return follow(node) if "name" not in node and "$ref" in node else node

    messages = [follow(operation["messages"][0]) for operation in document["operations"].values()]
    assert [each["name"] for each in messages] == ["brand.created", "legacy.thing", "zahlung:/geprüft"]
    payloads = Draft7Validator({"allOf": [messages[2]["payload"]], "components": document["components"]})
    paid = {"amount": 1, "at": "2030-01-01T00:00:00Z", "how": {"kind": "cash"}, "place": [1.5, "x"]}
    assert payloads.is_valid(paid)
    assert not payloads.is_valid(paid | {"place": ["x", 1.5]})


def test_the_published_schema_accepts_the_asyncapi_document(bus):
    package = os.environ.get("ASYNCAPI_SPECS")
    if not package:
        why = "Set ASYNCAPI_SPECS to the folder of the npm package @asyncapi/specs."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    published = Draft7Validator(json.loads(Path(package, "schemas", "3.0.0-without-$id.json").read_text()))
    subscribe(bus, ["*", "legacy.thing"])
    document = asyncapi.document(bus)
    published.validate(document)
    document["components"]["schemas"]["Paid"]["discriminator"] = {"propertyName": "kind"}
    assert not published.is_valid(document)
