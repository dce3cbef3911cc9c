"""A workflow's arguments on their way into a run's row, and out of it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from enum import Enum
from functools import cached_property
from typing import Any

from celerybus.model import payloads
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.names import checked_key
from celerybus.model.outcomes import PermanentError
from celerybus.model.payloads.unset import mark_unset, unset_in
from celerybus.store.runs import BRANCH_MARK, StoredRun
from celerybus.workflows import typed
from celerybus.workflows.added_fields import AddedFields
from celerybus.workflows.calls import Call


class Parameters:
    def __init__(self, function: Callable[..., Any], workflow: str, key: str | None) -> None:
        """`workflow` is how errors call it."""
        self.function, self._workflow, self._key = function, workflow, key
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters:
            raise BusError(f"The {workflow} must take the run as its first parameter.")
        self._signature = inspect.Signature(parameters[1:])
        self._defaults = {parameter.name: parameter.default for parameter in parameters[1:]}
        if key is not None:
            self.require("key", key)

    def require(self, option: str, parameter: str) -> None:
        if parameter not in self._signature.parameters:
            hint = did_you_mean(str(parameter), self._signature.parameters)
            raise BusError(f"The {self._workflow} has {option}={parameter!r}, but no such parameter.{hint}")

    def pack(self, args: Sequence[object], named: Mapping[str, object]) -> Call:
        try:
            bound = self._signature.bind(*args, **named)
        except TypeError as error:
            raise BusError(f"Cannot start the {self._workflow}: {error}.") from None
        given = {
            name: self._each(name, value, lambda *each: typed.round_trip(*each)[1])
            for name, value in bound.arguments.items()
        }
        defaults = {name: value for name, value in self._storable_defaults.items() if name not in given}
        what = f"The arguments of the {self._workflow}"
        return Call(
            given,
            self._defaults,
            self._key_of(given),
            payloads.encode(given, what),
            payloads.encode(defaults, what),
            unset_in(given | defaults),
        )

    @cached_property
    def _storable_defaults(self) -> dict[str, Any]:
        """A run keeps the defaults that it was started with, whatever a deploy makes of them."""
        found = {}
        for name, default in self._defaults.items():
            if default is not inspect.Parameter.empty:
                with suppress(BusError):
                    found[name] = None if default is None else typed.round_trip(self.function, name, default)[1]
        return found

    def _key_of(self, given: Mapping[str, Any]) -> str | None:
        if self._key is None:
            return None
        value = given.get(self._key, self._defaults[self._key])
        value = value.value if isinstance(value, Enum) else value
        return checked_key(
            str(value) if type(value) is date else value, f"The key {self._key!r} of the {self._workflow}"
        )

    def _each(self, name: str, value: Any, convert: Callable[[Any, str, Any], Any]) -> Any:
        """The annotation of `*args` or `**kwargs` is for each of their values."""
        match self._signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                return tuple(convert(self.function, name, item) for item in value)
            case inspect.Parameter.VAR_KEYWORD:
                return {key: convert(self.function, name, item) for key, item in value.items()}
        return convert(self.function, name, value)

    def unpack(self, run: StoredRun, added: AddedFields) -> inspect.BoundArguments:
        if (bound := self._unpack_plain(run)) is not None:
            return bound
        given = added.fill("arguments", typed.Stored(run.arguments or "{}", None), self._read)
        defaults = added.fill("defaults", typed.Stored(self._changed_defaults(run), None), self._read_defaults)
        bound = self._signature.bind_partial()
        bound.arguments.update(self._read(payloads.decode(given.text)))
        bound.arguments.update(self._read_defaults(payloads.decode(defaults.text)))
        for unset in (run.unset, given.unset, defaults.unset):
            mark_unset(bound.arguments, unset)
        with self._as_started():
            bound.apply_defaults()
            return self._signature.bind(*bound.args, **bound.kwargs)

    def _unpack_plain(self, run: StoredRun) -> inspect.BoundArguments | None:
        """The usual call gives every parameter, and has no model that could have gained a field."""
        text = run.arguments or "{}"
        if text.count("{") > 1 or run.unset or (given := payloads.decode(text)).keys() != self._defaults.keys():
            return None
        arguments = self._read(given)
        return inspect.BoundArguments(self._signature, {name: arguments[name] for name in self._defaults})

    def _read(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {name: value for name, value in arguments.items() if name != BRANCH_MARK}
        with self._as_started():
            if unknown := [name for name in arguments if name not in self._signature.parameters]:
                raise TypeError(f"it has no parameter {unknown[0]!r}")
            return {name: self._each(name, value, typed.restore) for name, value in arguments.items()}

    def _read_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """None may be a default whatever the annotation says."""
        return {**defaults, **self._read({name: value for name, value in defaults.items() if value is not None})}

    @contextmanager
    def _as_started(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, BusError) as error:
            raise PermanentError(f"The {self._workflow} has changed under this unfinished run: {error}") from None

    def _changed_defaults(self, run: StoredRun) -> str:
        """Those that the run was started with, and that the code no longer has."""
        present = {name: payloads.encode(value) for name, value in self._storable_defaults.items()}
        started_with = payloads.decode(run.defaults or "{}").items()
        return payloads.encode(
            {
                name: value
                for name, value in started_with
                if name in self._defaults and payloads.encode(value) != present.get(name)
            }
        )
