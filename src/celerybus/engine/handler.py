"""A handler, which is any of a subscriber, channel, job or workflow, and the registry of them."""

from abc import abstractmethod
from collections.abc import Iterator

from celerybus.engine.attempt import Attempt
from celerybus.engine.definition import Definition
from celerybus.model.errors import BusError
from celerybus.model.flow import Limit
from celerybus.store.tables import Kind


class Handler(Definition):
    @abstractmethod
    def run(self, attempt: Attempt) -> None:
        """Once this returns, the slice marks the delivery done. An async handler's runs in a greenlet on the loop."""


class Registry:
    def __init__(self) -> None:
        self._by_name: dict[tuple[Kind, str], Handler] = {}
        self._by_function: dict[int, Handler] = {}
        self._limits: dict[str, Limit] = {}

    def __iter__(self) -> Iterator[Handler]:
        return iter(dict.fromkeys(self._by_name.values()))

    def get(self, kind: Kind, name: str) -> Handler | None:
        return self._by_name.get((kind, name))

    def of_function(self, function: object) -> Handler | None:
        return self._by_function.get(id(function))

    def add_limit(self, limit: Limit) -> Limit:
        if self._limits.setdefault(limit.name, limit) != limit:
            raise BusError(f"Two limits are named {limit.name!r}, and they differ. Make it once, and import it.")
        return limit

    def add(self, handler: Handler) -> None:
        names = (handler.name, *handler.options.aliases)
        for name in names:
            if other := self.get(handler.kind, name):
                raise BusError(
                    f"Two {handler.kind}s are named {name!r}: {_source_of(other)} and {_source_of(handler)}. "
                    "Give one of them another name=."
                )
        self._by_name.update({(handler.kind, name): handler for name in names})
        self._by_function[id(handler.function)] = handler


def _source_of(handler: Handler) -> str:
    function = handler.function
    return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
