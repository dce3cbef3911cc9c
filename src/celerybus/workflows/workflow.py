"""A workflow as a handler."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from enum import Enum
from typing import Any

from sqlalchemy import Connection

from celerybus import payloads
from celerybus.delivery.attempt import Attempt
from celerybus.errors import BusError, did_you_mean
from celerybus.names import checked_key, digest
from celerybus.options import Common, LimitedOptions, flag
from celerybus.outcomes import PermanentError
from celerybus.store import runs
from celerybus.store.tables import Kind
from celerybus.workflows import typed
from celerybus.workflows.execution import Execution
from celerybus.workflows.run import Run
from celerybus.writes.starts import Startable


class WorkflowOptions(LimitedOptions, total=False):
    key: str | None
    once: bool


class Workflow(Startable):
    kind = Kind.WORKFLOW

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        name = getattr(function, "__name__", None)
        super().__init__(function, Common.of(self.kind, name, options, WorkflowOptions.__annotations__))
        if self.is_async or inspect.isgeneratorfunction(function):
            raise BusError(f"The {self} must be a plain `def`. Its steps may be `async def`.")
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters:
            raise BusError(f"The {self} must take the run as its first parameter.")
        self._signature = inspect.Signature(parameters[1:])
        self._key: str | None = options.get("key")
        self.once = flag(options.get("once", False), "once")
        if self._key is not None and self._key not in self._signature.parameters:
            hint = did_you_mean(str(self._key), self._signature.parameters)
            raise BusError(f"The {self} has key={self._key!r}, but no such parameter.{hint}")

    def pack(self, args: Sequence[object], named: Mapping[str, object]) -> tuple[str, str | None]:
        try:
            bound = self._signature.bind(*args, **named)
        except TypeError as error:
            raise BusError(f"Cannot start the {self}: {error}.") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = self._each(name, value, lambda *given: typed.round_trip(*given)[1])
        arguments = payloads.encode(bound.arguments, f"The arguments of the {self}")
        return arguments, self._key_of(bound)

    def _key_of(self, bound: inspect.BoundArguments) -> str | None:
        if self._key is not None:
            bound.apply_defaults()
            value = bound.arguments[self._key]
            value = value.value if isinstance(value, Enum) else value
            return checked_key(str(value) if type(value) is date else value, f"The key {self._key!r} of the {self}")
        if not self.once:
            return None
        # A default is the same argument whether it is spelt out or not.
        parameters = self._signature.parameters
        given = {name: value for name, value in bound.arguments.items() if value != parameters[name].default}
        plain = payloads.decode(payloads.encode(given))  # models become dicts, which can be sorted
        return digest(payloads.encode(_sorted(plain)))

    def _each(self, name: str, value: Any, convert: Callable[[Any, str, Any], Any]) -> Any:
        """The annotation of `*args` or `**kwargs` is for each of their values."""
        match self._signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                return tuple(convert(self.function, name, item) for item in value)
            case inspect.Parameter.VAR_KEYWORD:
                return {key: convert(self.function, name, item) for key, item in value.items()}
        return convert(self.function, name, value)

    def _unpack(self, stored: str) -> inspect.BoundArguments:
        bound = self._signature.bind_partial()
        try:
            for name, value in payloads.decode(stored).items():
                if name not in self._signature.parameters:
                    raise TypeError(f"it has no parameter {name!r}")
                bound.arguments[name] = self._each(name, value, typed.restore)
            bound.apply_defaults()
            return self._signature.bind(*bound.args, **bound.kwargs)
        except (TypeError, BusError) as error:
            raise PermanentError(f"The {self} has changed under this unfinished run: {error}") from None

    def load(self, connection: Connection, subjects: list[int]) -> Sequence[Sequence[Any]]:
        return runs.load(connection, subjects)

    def identify(self, work: Any) -> dict[str, str | None]:
        return {"event_id": work.causation_id, "run_id": work.id}

    def stored_texts(self, work: Any) -> Iterator[str]:
        yield work.arguments or ""
        yield from (step.result for step in work.steps.values() if step.result)

    def run(self, attempt: Attempt) -> None:
        bound = self._unpack(attempt.work.arguments)
        execution = Execution(attempt)
        execution.run(lambda: self.function(Run(execution), *bound.args, **bound.kwargs))


def _sorted(value: object) -> object:
    """Equal dicts give equal text, in whatever order they were built."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=repr)}
    return type(value)(map(_sorted, value)) if isinstance(value, list | tuple) else value
