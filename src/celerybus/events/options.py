"""Which events a subscriber wants, and the options that only subscribers have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.events import Catalog
from celerybus.model.flow import Flow
from celerybus.model.names import checked_pattern, matches
from celerybus.model.options import LimitedOptions

Wanted = str | type[BaseModel]

# The key field that puts every event in one line.
ONE_KEY = ""


class SubscriberOptions(LimitedOptions, total=False):
    key: str | Mapping[Any, str]
    debounce: Duration
    debounce_max: Duration


def key_fields(
    catalog: Catalog, wanted: Wanted | Sequence[Wanted], options: Mapping[str, Any]
) -> dict[str, str | None]:
    """Each pattern, with the payload field that holds its key."""
    listed = wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
    patterns = [_pattern(catalog, each) for each in listed]
    if not patterns:
        raise BusError("A subscriber needs at least one event.")
    is_debounced = options.get("debounce") is not None
    # One key for all partitions would let one tenant's event take the place of another's.
    for option in ("key", "partition") if is_debounced else ("key",):
        if options.get(option) is not None:
            return {**_fields(catalog, patterns, options[option], option)}
    return dict.fromkeys(patterns, ONE_KEY if is_debounced else None)


def with_partition_fields(flow: Flow, catalog: Catalog, patterns: Collection[str], given: object) -> Flow:
    """`partition=` may map each event to its field, as `key=` may."""
    if flow.partitioning is None or not isinstance(given, Mapping):
        return flow
    fields = tuple(sorted(_fields(catalog, patterns, given, "partition").items()))
    return replace(flow, partitioning=replace(flow.partitioning, fields=fields))


def _fields(catalog: Catalog, patterns: Collection[str], given: Any, option: str) -> dict[str, str]:
    fields = (
        {_pattern(catalog, each): given[each] for each in given}
        if isinstance(given, Mapping)
        else dict.fromkeys(patterns, given)
    )
    if not all(isinstance(field, str) and field for field in fields.values()):
        raise BusError(f"{option} must be a payload field's name, or a mapping from each event to one, not {given!r}.")
    if missing := [pattern for pattern in patterns if pattern not in fields]:
        raise BusError(f"{option} names no field for {missing[0]!r}.")
    if extra := [pattern for pattern in fields if not any(matches(mine, pattern) for mine in patterns)]:
        raise BusError(f"{option} names a field for {extra[0]!r}, which the subscriber does not subscribe to.")
    return fields


def _pattern(catalog: Catalog, wanted: object) -> str:
    if isinstance(wanted, type):
        return catalog.declaration_of(wanted).name
    if callable(wanted):
        raise BusError("Say which events the subscriber wants, as in @bus.subscriber('order.placed').")
    return checked_pattern(wanted)


def debounce_of(options: Mapping[str, Any]) -> tuple[float | None, float | None]:
    quiet, longest = (
        None if options.get(name) is None else seconds(options[name], name, positive=True)
        for name in ("debounce", "debounce_max")
    )
    if longest is not None and (quiet is None or longest < quiet):
        raise BusError("debounce_max needs a debounce= that is no longer than it.")
    return quiet, longest
