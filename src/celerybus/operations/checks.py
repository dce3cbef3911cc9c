"""Mistakes that show in the code alone. Needs no server."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from types import SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from celerybus.bus import Bus
from celerybus.engine.discovery import import_packages
from celerybus.engine.handler import Handler
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.events import Catalog, Event
from celerybus.model.names import is_wildcard, matches
from celerybus.operations.values import Problem
from celerybus.store.tables import Kind


def check(bus: Bus, undeclared: Collection[str] = ()) -> list[Problem]:
    """`undeclared` holds patterns for the names that are meant to have no declaration."""
    runtime, problems = bus.runtime, []
    try:
        settings = runtime.settings
    except BusError as error:
        return [Problem("error", "settings", str(error))]
    for package in settings.packages:
        try:
            import_packages([package])
        except BusError as error:
            problems.append(Problem("error", "import", str(error)))
    for handler in runtime.handlers:
        try:
            handler.prepare(settings.retry)
        except BusError as error:
            problems.append(Problem("error", "options", str(error)))
        if handler.kind is Kind.SUBSCRIBER:
            problems += _of_subscriber(handler, runtime.catalog, undeclared)
        if handler.kind is Kind.CHANNEL and hasattr(handler.function, "check"):
            problems += [Problem("error", "template", f"Channel {handler.name}: {p}") for p in handler.function.check()]
    return sorted(problems, key=lambda problem: problem.severity)


def _of_subscriber(handler: Handler, catalog: Catalog, undeclared: Collection[str]) -> Iterator[Problem]:
    try:
        accepted = _payload_types(_first_annotation(handler.function))
    except Exception as error:
        accepted = []
        yield Problem("warning", "payload", f"The annotation of the {handler} cannot be checked: {error}.")
    wants_a_dict = bool(accepted) and all(issubclass(kind, Mapping) for kind in accepted)
    expects = " | ".join(kind.__name__ for kind in accepted)

    for pattern in handler.patterns:
        if pattern == "*" or any(matches(pattern, name) for name in catalog.by_name):
            continue
        # `Event[dict]` says that it is meant, unless the name is a slip of the finger away from a declared one.
        meant = wants_a_dict and not get_close_matches(pattern, catalog.by_name, cutoff=0.88)
        if not meant and not any(matches(allowed, pattern) for allowed in undeclared):
            what = "matches no declared event" if is_wildcard(pattern) else "nothing declares"
            message = f"The {handler} subscribes to {pattern!r}, which {what}.{did_you_mean(pattern, catalog.by_name)}"
            yield Problem("error", "undeclared", message)
        elif accepted and not issubclass(dict, tuple(accepted)) and not wants_a_dict:
            message = f"The {handler} is typed for {expects}, but {pattern!r} is not declared and carries a dict."
            yield Problem("error", "payload", message)

    for declared in catalog:
        wanted = any(matches(pattern, declared.name) for pattern in handler.patterns)
        if wanted and accepted and not issubclass(declared.model, tuple(accepted)):
            carried = f"{declared.name!r} carries {declared.model.__name__}"
            yield Problem("error", "payload", f"The {handler} is typed for {expects}, but {carried}.")


def _first_annotation(function: Any) -> Any:
    """Only this one is resolved: the others may name what is imported for type checkers alone."""
    annotation = next(iter(inspect.signature(function).parameters.values())).annotation
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(SimpleNamespace(__annotations__={"event": annotation}), names)["event"]


def _payload_types(annotation: Any) -> list[type]:
    """What `Event[...]`, or a sequence or union of them, accepts. Empty if it may accept anything."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Event:
        members = get_args(arguments[0]) if get_origin(arguments[0]) in (Union, UnionType) else arguments
        kinds = [get_origin(member) or member for member in members]
        checkable = all(isinstance(kind, type) and issubclass(kind, BaseModel | Mapping) for kind in kinds)
        return [dict if issubclass(kind, dict) else kind for kind in kinds] if checkable else []
    each = [_payload_types(argument) for argument in arguments if argument is not Ellipsis]
    return [kind for kinds in each for kind in kinds] if all(each) else []
