"""Events as handlers see them, and the catalog of those that an application declares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar, cast

from pydantic import BaseModel, ValidationError

from celerybus.model import payloads
from celerybus.model.errors import BusError, explain
from celerybus.model.names import checked_name
from celerybus.model.payloads import enums
from celerybus.model.payloads.trip import as_fields, require_intact
from celerybus.model.payloads.unset import mark_unset, unset_in
from celerybus.model.priorities import Priority, checked_priority

Data_co = TypeVar("Data_co", covariant=True)

_DEFAULT_PRIORITY = Priority.DEFAULT.value

# What a schedule adds to the metadata of its events: its own name, and the tick's time.
SCHEDULE, SCHEDULED_FOR = "schedule", "scheduled_for"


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

    @property
    def scheduled_for(self) -> datetime | None:
        """If a schedule emitted it: the tick's time in UTC, however late that was."""
        tick = self.metadata.get(SCHEDULED_FOR) if SCHEDULE in self.metadata else None
        return tick if isinstance(tick, datetime) else None


class Packed(NamedTuple):
    name: str
    priority: int  # as declared
    fields: Mapping[Any, Any]
    text: str
    unset: str | None = None


@dataclass(frozen=True, slots=True)
class Declaration:
    name: str
    model: type[BaseModel]
    priority: int

    def read(self, stored: object, unset: str | None = None) -> BaseModel:
        """The model for a decoded payload, which has its fields by name and enums by value."""
        try:
            model: BaseModel = self.model.__pydantic_validator__.validate_python(
                stored, strict=False, by_alias=False, by_name=True
            )
        except Exception as error:
            raise self._invalid(error) from None
        if unset:
            mark_unset(model, unset)
        return model

    def write(self, event: BaseModel) -> Packed:
        """Refuses now what a handler could not read, or would read as another."""
        fields = _fields(event, self.name)
        text = payloads.encode(fields)
        arrived = self.read(payloads.decode(text))
        is_flat = event.__dict__ == fields == arrived.__dict__ and not enums.in_unions(self.model)
        if not is_flat:
            require_intact(event, arrived, text, f"The payload of {self.name!r}")
        unset = None if is_flat and event.model_fields_set >= fields.keys() else unset_in(event)
        return Packed(self.name, self.priority, fields, text, unset)

    def validate(self, given: object) -> BaseModel:
        unset = None
        if isinstance(given, BaseModel) and type(given) is not self.model:
            given, unset = _fields(given, self.name), unset_in(given)
        try:
            model = self.model.model_validate(given, by_name=True)
        except Exception as error:
            raise self._invalid(error) from None
        mark_unset(model, unset)
        return model

    def _invalid(self, error: Exception) -> BusError:
        why = explain(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        return BusError(f"The payload of {self.name!r} is not a valid {self.model.__name__}: {why}.")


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

    def pack(self, event: object, data: object) -> Packed:
        """What was passed to `emit`, as it is stored."""
        declaration = self._by_model.get(type(event))
        if declaration is not None:
            if data is not None:
                raise BusError("Pass either a declared event, or a name and its data, not both.")
        elif type(event) is not str and isinstance(event, BaseModel):
            declaration = self.declaration_of(type(event))
        elif isinstance(event, type):
            raise BusError(f"Emit an instance of {event.__name__}, not the class.")
        else:
            name = checked_name(event, "event")
            data = {} if data is None else data
            if (declaration := self.by_name.get(name)) is None:
                return _undeclared(name, data)
            event = declaration.validate(data)
        return declaration.write(cast(BaseModel, event))


def _undeclared(name: str, data: object) -> Packed:
    fields = data if type(data) is dict else _fields(data, name)
    if fields is data:
        return Packed(name, _DEFAULT_PRIORITY, fields, payloads.encode(fields, exact=True))
    return Packed(name, _DEFAULT_PRIORITY, fields, as_fields(data, f"The payload of {name!r}"), unset_in(data))


def _fields(data: object, name: str) -> Mapping[Any, Any]:
    if isinstance(data, BaseModel):
        try:
            data = data.__pydantic_serializer__.to_python(data, round_trip=True, by_alias=False, warnings=False)
        except (ValueError, TypeError) as error:
            raise BusError(f"The payload of {name!r} cannot be stored: {error}.") from None
    if type(data) is not dict and not isinstance(data, Mapping):
        raise BusError(f"The payload of {name!r} must have named fields, and not be a {type(data).__name__}.")
    return data
