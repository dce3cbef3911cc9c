"""The events that the code declares or subscribes to. Needs no server."""

from dataclasses import dataclass
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from celerybus.bus import Bus
from celerybus.model.names import is_wildcard, matches
from celerybus.model.priorities import Priority


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    model: str | None  # None: it is subscribed to by name, and not declared
    description: str | None
    priority: int
    schema: dict[str, Any] | None
    subscribers: list[str]


class LenientSchema(GenerateJsonSchema):
    """A field that JSON Schema cannot describe is described as anything."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        described = super().default_schema(schema)
        if any(each.get("writeOnly") for each in (described, *described.get("anyOf", ()))):
            described.pop("default", None)  # a secret's
        return described


def entries(bus: Bus) -> list[Entry]:
    runtime = bus.runtime
    runtime.discover()
    named = {pattern for handler in runtime.handlers for pattern in handler.patterns if not is_wildcard(pattern)}
    found = []
    for name in sorted(named | runtime.catalog.by_name.keys()):
        wanting = sorted(each.name for each in runtime.handlers if any(matches(p, name) for p in each.patterns))
        if (declared := runtime.catalog.by_name.get(name)) is None:
            found.append(Entry(name, None, None, Priority.DEFAULT.value, None, wanting))
            continue
        schema = declared.model.model_json_schema(by_alias=False, schema_generator=LenientSchema)
        model = f"{declared.model.__module__}.{declared.model.__qualname__}"
        found.append(Entry(name, model, schema.get("description"), declared.priority, schema, wanting))
    return found
