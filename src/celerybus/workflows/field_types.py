"""Gives a value that is to be matched the form that it has in a declared event's stored payload."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from celerybus.model import payloads
from celerybus.model.awaited import comparable

UNFIT = object()


class _Field(NamedTuple):
    adapter: TypeAdapter[Any]
    name: str
    model: type[BaseModel] | None  # that has it, and may serialize it in a way of its own

    def stored(self, given: object) -> object:
        value = self.adapter.validate_python(given, strict=False)
        if self.model is not None:
            with suppress(Exception):  # its code may need the other fields
                alone = self.model.model_construct(None, **{self.name: value})
                return alone.model_dump(include={self.name}, round_trip=True, by_alias=False, warnings=False)[self.name]
        return self.adapter.dump_python(value, round_trip=True, warnings=False)


def as_stored(model: type[BaseModel], path: str, value: object) -> object:
    """UNFIT if the field can hold no such value. It stays as it is if the field's type is not known."""
    fields = _fields_at(model, path)
    for given in (value, comparable(value)):  # an integer or a UUID is also the same id as text
        for field in fields:
            with suppress(Exception):
                return payloads.decode(payloads.encode(field.stored(given)))
    return UNFIT if fields else value


@lru_cache(maxsize=4096)
def _fields_at(model: type[BaseModel], path: str) -> list[_Field]:
    """Several, if the path leads through a union."""
    try:
        return list(_find(model, path.split(".")))
    except (NameError, PydanticUserError):
        return []


def _find(holder: Any, path: list[str]) -> Iterator[_Field]:
    name, *rest = path
    origin = get_origin(holder)
    if origin in (Union, UnionType, Annotated):
        for member in get_args(holder)[: 1 if origin is Annotated else None]:
            yield from _find(member, path)
    elif (annotation := _annotation_in(holder, name)) is None:
        return
    elif rest:
        yield from _find(annotation, rest)
    else:
        model = holder if _is_a_model(holder) else None
        yield _Field(TypeAdapter(annotation, config=model.model_config if model else None), name, model)


def _annotation_in(holder: Any, name: str) -> Any:
    if _is_a_model(holder):
        return holder.model_fields[name].rebuild_annotation() if name in holder.model_fields else None
    if is_dataclass(holder) or (isinstance(holder, type) and issubclass(holder, dict)):  # or a TypedDict
        return get_type_hints(holder).get(name)
    return get_args(holder)[1] if get_origin(holder) in (dict, Mapping) and get_args(holder) else None


def _is_a_model(holder: object) -> bool:
    return isinstance(holder, type) and issubclass(holder, BaseModel)
