"""Which fields of a model were left to their defaults.

Every field is stored, so that a default from a factory, or one that a deploy changes, arrives as it was. Which of
them were not set is stored beside the text, for `model_dump(exclude_unset=True)` and `model_fields_set`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from celerybus.model.payloads import enums
from celerybus.model.payloads.parts import parts_of

_HERE = ""  # holds a model's own unset fields, among the labels of its parts
_ENUMS = "enums"  # and this, the members of enums that its text cannot tell from plain values


def unset_in(value: object) -> str | None:
    """As JSON, such as {"": ["phone"], ".address": {"": ["floor"]}}. None if every field was set."""
    tree = _tree(value)
    return to_json(tree).decode() if tree else None


def mark_unset(value: object, unset: str | None) -> None:
    """Passes over fields and models that a deploy has removed."""
    if unset:
        _mark(value, from_json(unset))


def _tree(value: object) -> dict[str, Any]:
    tree: dict[str, Any] = {label: inner for label, part in _labelled(value) if (inner := _tree(part))}
    if isinstance(value, BaseModel) and (names := type(value).model_fields.keys() - value.model_fields_set):
        tree[_HERE] = sorted(names)
    if isinstance(value, BaseModel) and (members := enums.members_in(value)):
        tree[_ENUMS] = members
    return tree


def _mark(value: object, tree: Mapping[str, Any]) -> None:
    if isinstance(value, BaseModel):
        value.model_fields_set.difference_update(tree.get(_HERE, ()))
        enums.restore(value, tree.get(_ENUMS, {}))
    if tree.keys() - {_HERE, _ENUMS}:
        for label, part in _labelled(value):
            if label in tree:
                _mark(part, tree[label])


def _labelled(value: object) -> Iterator[tuple[str, Any]]:
    for position, (key, part) in enumerate((parts_of(value) or {}).items()):
        yield "." + key if isinstance(key, str) and key.isprintable() else str(position), part
