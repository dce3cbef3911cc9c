"""The catalog as an AsyncAPI 3.0 document."""

import re
from typing import Any

from pydantic.json_schema import JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from celerybus.bus import Bus
from celerybus.model.names import digest
from celerybus.operations.catalog import LenientSchema, entries

_NOT_IN_A_KEY = re.compile(r"[^A-Za-z0-9._-]")


class _Draft7(LenientSchema):
    """AsyncAPI's schemas extend draft 7 of JSON Schema, which is older than pydantic's."""

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        described = super().tagged_union_schema(schema)
        described.pop("discriminator", None)  # AsyncAPI gives the word another meaning
        return described

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        described = super().tuple_schema(schema)
        if "prefixItems" in described:
            if "items" in described:
                described["additionalItems"] = described["items"]
            described["items"] = described.pop("prefixItems")
        return described

    def normalize_name(self, name: str) -> str:
        return _key(super().normalize_name(name))


def _key(name: str) -> str:
    plain = _NOT_IN_A_KEY.sub("_", name)
    return name if plain == name else f"{plain}-{digest(name)[:6]}"


def document(bus: Bus, version: str = "1.0.0") -> dict[str, Any]:
    """A channel for each event, and a receiving operation for each of its subscribers."""
    catalog, declared = entries(bus), bus.runtime.catalog.by_name
    references, schemas = models_json_schema(
        [(each.model, "validation") for each in declared.values()],
        by_alias=False,
        ref_template="#/components/schemas/{model}",
        schema_generator=_Draft7,
    )
    channels, messages, operations = {}, {}, {}
    for entry in catalog:
        key = _key(entry.name)
        payload = references[declared[entry.name].model, "validation"] if entry.model else {"type": "object"}
        described = {"description": entry.description} if entry.description else {}
        messages[key] = {"name": entry.name, "payload": payload, "x-priority": entry.priority, **described}
        channels[key] = {"address": entry.name, "messages": {key: {"$ref": f"#/components/messages/{key}"}}}
        for subscriber in entry.subscribers:
            operations[f"{_key(subscriber)}--{key}"] = {
                "action": "receive",
                "title": subscriber,
                "channel": {"$ref": f"#/channels/{key}"},
                "messages": [{"$ref": f"#/channels/{key}/messages/{key}"}],
            }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": bus.app.main or "celerybus", "version": version},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": operations,
        "components": {"messages": messages, "schemas": schemas.get("$defs", {})},
    }
