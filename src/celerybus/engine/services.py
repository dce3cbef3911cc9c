"""Clients and other services that handlers share, each built once in each process."""

import threading
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

from celerybus.model.errors import BusError


class Services:
    def __init__(self) -> None:
        self.factories: dict[Any, Callable[[], Any]] = {}
        self.forget_instances()

    def forget_instances(self) -> None:
        self.instances: dict[Any, Any] = {}
        self._building = threading.RLock()  # a factory may resolve another service

    def provide(self, service: Any, factory: Callable[[], Any]) -> None:
        if not callable(factory):
            raise BusError(f"The factory for {_name(service)} must be callable, not a {type(factory).__name__}.")
        if iscoroutinefunction(factory):
            raise BusError(f"The factory for {_name(service)} must not be `async def`: ctx.resolve is not awaited.")
        self.factories[service] = factory
        self.instances.pop(service, None)

    def resolve(self, service: Any) -> Any:
        if service not in self.instances:
            if service not in self.factories:
                raise BusError(f"Nothing provides {_name(service)}. Call bus.provide({_name(service)}, factory).")
            with self._building:
                if service not in self.instances:
                    self.instances[service] = self.factories[service]()
        return self.instances[service]


def _name(service: object) -> str:
    return getattr(service, "__name__", repr(service))
