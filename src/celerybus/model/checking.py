"""Checks options and settings with pydantic, and words its complaints as a BusError that names the one at fault."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from celerybus.model.durations import seconds
from celerybus.model.errors import BusError, did_you_mean


def _not_a_flag(value: object) -> object:
    return repr(value) if isinstance(value, bool) else value  # pydantic would take True for 1


def listed(value: object) -> object:
    """One may be given in place of a list."""
    return value if isinstance(value, list | tuple | set) else [value]


def whole_number(least: int) -> Any:
    return Field(ge=least, lt=2**31, description=f"a whole number from {least} up")


# A type's description completes the sentence "... must be". Each takes text too, as an environment variable gives it.
Number = Annotated[int, BeforeValidator(_not_a_flag)]
Count = Annotated[Number, whole_number(1)]
Flag = Annotated[
    bool,
    BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value),
    Field(description="True or False"),
]
Seconds = Annotated[float, BeforeValidator(lambda value, field: seconds(value, str(field.field_name)))]
PositiveSeconds = Annotated[
    float, BeforeValidator(lambda value, field: seconds(value, str(field.field_name), positive=True))
]


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Passes over the names that are not its own."""
        try:
            return cls.model_validate(dict(given))
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            described = {field.alias or own: field.description for own, field in cls.model_fields.items()}
            raise _refusal(name, described[name], given[name]) from None


def _refusal(what: str, must_be: str | None, value: object) -> BusError:
    return BusError(f"{what} must be {must_be}, not {value!r}.")


_adapter = cache(TypeAdapter[Any])


def _alone(kind: Any, value: object, what: str) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError:
        raise _refusal(what, get_args(kind)[-1].description, value) from None


def count(value: object, what: str) -> int:
    return int(_alone(Count, value, what))


def flag(value: object, what: str) -> bool:
    return value if isinstance(value, bool) else bool(_alone(Flag, value, what))


def refuse_unknown(given: Collection[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise BusError(f"{name!r} is not {what}.{did_you_mean(name, known)}")
