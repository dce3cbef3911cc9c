"""Events as handlers see them, and the catalog of those that an application declares."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from dataclasses import fields as dataclass_fields
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from celerybus import payloads
from celerybus.errors import BusError, explain
from celerybus.names import checked_name
from celerybus.priorities import Priority, checked_priority

Data_co = TypeVar("Data_co", covariant=True)

_DEFAULT_PRIORITY = Priority.DEFAULT.value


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

    def read(self, stored: object, unset: str | None = None) -> BaseModel:
        """The model for a decoded payload, which has its fields by name and enums by value."""
        try:
            model: BaseModel = self.model.__pydantic_validator__.validate_python(
                stored, strict=False, by_alias=False, by_name=True
            )
        except Exception as error:
            raise self._invalid(error) from None
        return model

    def write(self, event: Any) -> tuple[Mapping[Any, Any], str]:
        """The fields and the stored text. Refuses now what a handler could not read, or would read as another."""
        fields = _fields(event, self.name)
        text = payloads.encode(fields)
        arrived = self.read(payloads.decode(text))
        sent = event.__dict__
        if sent == fields == arrived.__dict__:
            return fields, text
        if (path := _change(event, arrived)) is not None:
            raise BusError(
                f"The payload of {self.name!r} would not arrive as it was sent: {'.'.join(path) or 'it'} changes "
                "when it is stored and read back. Look for an excluded field, a value that is not of the field's "
                "own type, a serializer that loses something, or a validator that changes its own result."
            )
        if _count_secrets(event) > text.count('{"$secret":'):
            raise BusError(f"A serializer of {self.name!r} would store a secret unmarked. Give it when_used='json'.")
        return fields, text

    def validate(self, given: object) -> BaseModel:
        if isinstance(given, BaseModel) and type(given) is not self.model:
            given = _fields(given, self.name)
        try:
            return self.model.model_validate(given, by_name=True)
        except Exception as error:
            raise self._invalid(error) from None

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

    def pack(self, event: object, data: object) -> tuple[str, int, Mapping[Any, Any], str]:
        """The name, declared priority, fields and stored text of what was passed to `emit`."""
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
                fields = data if type(data) is dict else _fields(data, name)
                return name, _DEFAULT_PRIORITY, fields, payloads.encode(fields, exact=fields is data)
            event = declaration.validate(data)
        fields, text = declaration.write(event)
        return declaration.name, declaration.priority, fields, text


def _fields(data: object, name: str) -> Mapping[Any, Any]:
    if isinstance(data, BaseModel):
        try:
            data = data.__pydantic_serializer__.to_python(data, round_trip=True, by_alias=False, warnings=False)
        except (ValueError, TypeError) as error:
            raise BusError(f"The payload of {name!r} cannot be stored: {error}.") from None
    if type(data) is not dict and not isinstance(data, Mapping):
        raise BusError(f"The payload of {name!r} must have named fields, and not be a {type(data).__name__}.")
    return data


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, BaseModel):
        return {name: vars(value).get(name) for name in type(value).model_fields} | (value.model_extra or {})
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclass_fields(value)}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def _change(sent: Any, arrived: Any) -> list[str] | None:
    """The path to the first difference. Unlike `==`, this passes over private attributes and takes NaN for NaN."""
    ours, theirs = _parts(sent), _parts(arrived)
    if ours is None or theirs is None:
        alike = type(sent) is type(arrived) and payloads.encode(sent) == payloads.encode(arrived)
        return None if alike or sent == arrived else []
    is_record = isinstance(sent, BaseModel) or is_dataclass(sent)
    if ours.keys() != theirs.keys() or (is_record and type(sent) is not type(arrived)):
        return []
    for name, part in ours.items():
        if (path := _change(part, theirs[name])) is not None:
            return [str(name), *path]
    return None


def _count_secrets(value: object) -> int:
    if isinstance(value, payloads.SECRETS):
        return 1
    return sum(map(_count_secrets, (_parts(value) or {}).values()))
