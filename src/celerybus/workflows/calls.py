"""A workflow's arguments: as they are stored, and the keys by which the same call is known again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celerybus.model import payloads
from celerybus.model.names import digest, references_in
from celerybus.model.payloads import identity


@dataclass(frozen=True, slots=True)
class Call:
    given: Mapping[str, Any]  # by parameter
    parameters: Mapping[str, Any]  # each one's default, or `inspect.Parameter.empty`
    key: str | None  # the value of the parameter that `key=` names
    arguments: str
    defaults: str  # of the parameters that were not given
    unset: str | None

    @property
    def references(self) -> list[str]:
        """The ids among the arguments, and among the given fields of each."""
        plain: Any = identity.as_given(self.given, keep_made=False)
        holders = (plain, *(each for each in plain.values() if isinstance(each, dict)))
        return [reference for fields in holders for reference in sorted(references_in(fields))]

    def likenesses(self) -> list[str]:
        """For a replay: what the call is, and what it is about, which holds though an amount or a time is another."""
        about = self.key or self.references or _timeless(identity.as_given(self.given, keep_made=False))
        return [_digest(("is", identity.without_defaults(self._unusual))), _digest(("about", about))]

    def once_keys(self) -> list[str]:
        """For `once=True` without `key=`. Two calls with one of these in common are the same."""
        in_full = {**payloads.decode(self.defaults), **payloads.decode(self.arguments)}
        forms = (
            identity.as_given(self.given, keep_made=True),
            identity.without_defaults(self._unusual),
            identity.in_full(in_full),
        )
        return [_digest(form) for form in forms]

    def keys_before_factories(self) -> list[str]:
        """What it was known by before its models gained a field such as a random id."""
        return [_digest(identity.as_given(each, keep_made=False)) for each in (self.given, self._unusual)]

    def own_key(self) -> str:
        """The key in the run's row, which is all that the first release stores or looks for."""
        return _digest(_sorted(payloads.decode(payloads.encode(self._unusual))))

    def earlier_own_keys(self) -> list[str]:
        return [_digest(_sorted(form)) for form in self._earlier_forms()]

    def earlier_arguments(self) -> list[str]:
        return [payloads.encode(form) for form in self._earlier_forms()]

    def _earlier_forms(self) -> Iterator[object]:
        yield from identity.earlier_forms(self._unusual)
        if len(self._unusual) < len(self.given):  # a parameter's default may have changed to what is given
            yield from identity.earlier_forms(self.given)

    @property
    def _unusual(self) -> dict[str, Any]:
        """A default is the same argument whether it is spelt out or not."""
        return {name: value for name, value in self.given.items() if value != self.parameters[name]}


def _digest(form: object) -> str:
    return digest(payloads.encode(form, limit=4 * payloads.MAX_BYTES))  # a form may be longer than its value


def _sorted(value: object) -> object:
    """Equal dicts give equal text, in whatever order they were built."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=repr)}
    return type(value)(map(_sorted, value)) if isinstance(value, list | tuple) else value


def _timeless(value: object) -> object:
    if isinstance(value, dict):
        return {key: _timeless(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_timeless(item) for item in value]
    return None if isinstance(value, datetime | float) else value
