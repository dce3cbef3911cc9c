"""Events as handlers see them, and the catalog of those that an application declares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from celerybus import payloads
from celerybus.errors import BusError, explain
from celerybus.names import checked_name
from celerybus.priorities import Priority, checked_priority

Data_co = TypeVar("Data_co", covariant=True)


@dataclass(slots=True)
class Event(Generic[Data_co]):
    id: str
    name: str
    data: Data_co  # the declared model, or a dict for a name that has no declaration
    priority: int
    emitted_at: datetime
    metadata: Mapping[str, Any]
    correlation_id: str  # the id of the first event in its chain, unless the emit gave one
    causation_id: str | None  # the id of the event or tick whose handler emitted it


@dataclass(frozen=True, slots=True)
class Declaration:
    name: str
    model: type[BaseModel]
    priority: int

    def read(self, stored: object) -> BaseModel:
        """The model for a decoded payload, which has its fields by name and enums by value."""
        try:
            model: BaseModel = self.model.__pydantic_validator__.validate_python(
                stored, strict=False, by_alias=False, by_name=True
            )
        except ValidationError as error:
            raise self._invalid(error) from None
        return model

    def validate(self, given: object) -> BaseModel:
        try:
            return self.model.model_validate(given, by_name=True)
        except ValidationError as error:
            raise self._invalid(error) from None

    def _invalid(self, error: ValidationError) -> BusError:
        return BusError(f"The payload of {self.name!r} is not a valid {self.model.__name__}: {explain(error)}.")


class Catalog:
    def __init__(self) -> None:
        self.by_name: dict[str, Declaration] = {}
        self._by_model: dict[type, Declaration] = {}

    def __iter__(self) -> Iterator[Declaration]:
        return iter(self.by_name.values())

    def declare(self, name: str, model: type[BaseModel], priority: int) -> None:
        name = checked_name(name, "event")
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise BusError(f"The event {name!r} must be declared on a pydantic model, not on {model!r}.")
        if taken := self.by_name.get(name) or self._by_model.get(model):
            raise BusError(
                f"Cannot declare {model.__name__} as {name!r}: "
                f"{taken.model.__module__}.{taken.model.__name__} is already declared as {taken.name!r}."
            )
        self.by_name[name] = self._by_model[model] = Declaration(name, model, checked_priority(priority))

    def declaration_of(self, model: type) -> Declaration:
        try:
            return self._by_model[model]
        except KeyError:
            raise BusError(
                f"{model.__name__} is not a declared event. Decorate it with @bus.event('noun.verb')."
            ) from None

    def pack(self, event: object, data: object) -> tuple[str, int, Mapping[Any, Any], str]:
        """The name, declared priority, fields and stored text of what was passed to `emit`."""
        declaration: Declaration | None
        if isinstance(event, BaseModel):
            if data is not None:
                raise BusError("Pass either a declared event, or a name and its data, not both.")
            declaration = self.declaration_of(type(event))
        elif isinstance(event, type):
            raise BusError(f"Emit an instance of {event.__name__}, not the class.")
        else:
            name = checked_name(event, "event")
            data = {} if data is None else data
            if (declaration := self.by_name.get(name)) is None:
                fields = _fields(data, name)
                return name, Priority.DEFAULT.value, fields, payloads.encode(fields)
            event = declaration.validate(data)
        fields = _fields(event, declaration.name)
        text = payloads.encode(fields)
        # An instance may have been changed or built unchecked: refuse now what a handler could not read.
        declaration.read(payloads.decode(text))
        return declaration.name, declaration.priority, fields, text


def _fields(data: object, name: str) -> Mapping[Any, Any]:
    if isinstance(data, BaseModel):
        try:
            data = data.__pydantic_serializer__.to_python(data, round_trip=True, by_alias=False, warnings=False)
        except ValueError as error:
            raise BusError(f"The payload of {name!r} cannot be stored: {error}.") from None
    if type(data) is not dict and not isinstance(data, Mapping):
        raise BusError(f"The payload of {name!r} must be a mapping or a model, not {type(data).__name__}.")
    return data
