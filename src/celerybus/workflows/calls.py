"""A workflow's arguments: as they are stored, and the keys by which the same call is known again."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from celerybus.model import payloads
from celerybus.model.names import digest, references_in
from celerybus.model.payloads import identity
from celerybus.model.payloads.parts import parts_of


class OnceKeys(NamedTuple):
    """For `once=True` without `key=`. A call repeats one that has stored any of the keys that it seeks."""

    stored: list[str]
    sought: set[str]
    in_full: str  # the one key that leaves nothing out
    defaults: str  # JSON: for each default that the others leave out, its digest and whether it was spelt out

    def agrees_with(self, defaults: str | None) -> bool:
        """`pay("EUR")` is not `pay("USD")`, though each was the default in its day. But `pay()` stays `pay()`."""
        ours, theirs = json.loads(self.defaults), json.loads(defaults or "{}")
        pairs = ((ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
        return all(one == other or not (spelt or also_spelt) for (one, spelt), (other, also_spelt) in pairs)


@dataclass(frozen=True, slots=True)
class Call:
    given: Mapping[str, Any]  # by parameter
    parameters: Mapping[str, Any]  # each one's default, or `inspect.Parameter.empty`
    key: str | None  # the value of the parameter that `key=` names
    arguments: str
    defaults: str  # of the parameters that were not given
    unset: str | None

    @property
    def references(self) -> set[str]:
        """The ids among the arguments."""
        return {reference for _, reference in _ids_in(identity.as_given(self.given, keep_made=False))}

    def about(self) -> str:
        """What it is about, which holds though a replay gives it another amount or time."""
        plain = identity.as_given(self.given, keep_made=False)
        return _digest(self.key or sorted(set(_ids_in(plain))) or identity.timeless(plain))

    def likenesses(self) -> list[str]:
        """What tells it from others that are about the same: all its arguments, and all but their times."""
        forms = (
            identity.without_defaults(self._unusual),
            identity.timeless(identity.as_given(self.given, keep_made=False)),
        )
        return [_digest(form)[:16] for form in forms]

    def once_keys(self) -> OnceKeys:
        all_arguments = {**payloads.decode(self.defaults), **payloads.decode(self.arguments)}
        in_full = _digest(identity.in_full(all_arguments))
        as_given = _digest(identity.as_given(self.given, keep_made=True))
        keys = [as_given, _digest(identity.without_defaults(self._unusual)), in_full]

        # An id or a time from a factory makes a call another, except to a release whose model lacks that field.
        unmade = [_digest(identity.as_given(each, keep_made=False)) for each in (self.given, self._unusual)]
        if unmade[0] == as_given:
            stored, sought = keys, {*keys, *unmade, digest("unmade", as_given)}
        else:
            stored, sought = [*keys, digest("unmade", unmade[0])], {*keys, *unmade}

        usual = all_arguments.keys() - self._unusual.keys()
        defaults = {name: (all_arguments[name], name in self.given) for name in usual} | identity.defaults_in(
            self.given
        )
        digests = {name: (_digest(identity.in_full(value))[:8], spelt) for name, (value, spelt) in defaults.items()}
        return OnceKeys(stored, sought, in_full, json.dumps(digests))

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


def _ids_in(plain: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Each with the path to its field, so that a transfer from 1 to 2 is not one from 2 to 1."""
    for name, part in (parts_of(plain) or {}).items():
        here = f"{path}.{name}" if isinstance(plain, dict) else path
        is_list = isinstance(name, str) and name.endswith(("_ids", "Ids")) and isinstance(part, list | tuple | set)
        for fields in [{"id": each} for each in part] if is_list else [{name: part}]:
            yield from ((here, reference) for reference in references_in(fields))
        yield from _ids_in(part, here)
