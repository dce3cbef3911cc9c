"""Where an emit, a notification or a start comes from, which is what lets a replay recognize it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection

from celerybus.engine.handler import Handler, Registry
from celerybus.model import tracing
from celerybus.model.causes import Cause
from celerybus.model.names import digest
from celerybus.model.priorities import Priority
from celerybus.store import naming
from celerybus.store.naming import History, Named


@dataclass(slots=True)
class Origin:
    """The part of a handler's work from which a write comes. Application code has the empty origin."""

    cause: Cause = field(default_factory=Cause)
    priority: int = Priority.DEFAULT.value
    place: tuple[Any, ...] = ()  # the handler's id, and the step or page in it
    # Of a batch: for each id in its events' payloads, the origins of the events that have it.
    members: Mapping[str, list["Origin"]] = field(default_factory=dict)
    _seen: defaultdict[object, dict[object, int]] = field(default_factory=lambda: defaultdict(dict))
    _histories: dict[int, History] = field(default_factory=dict)

    def ordinal(self, what: object, variant: object) -> int:
        """Each variant of `what` counts as another thing, numbered as they come."""
        variants = self._seen[what]
        return variants.setdefault(variant, len(variants))

    def handed_on(self, lineage: str, ordinal_lineage: str, keyed_by: "Origin") -> Cause:
        """The cause to store with a new event or run."""
        ancestry = keyed_by.cause.ancestry_of(ordinal_lineage) if self.place else []
        return replace(self.cause, lineage=lineage if self.place else "", ancestry=ancestry, trace=tracing.current())

    def keyed_by(self, references: Collection[str]) -> "Origin":
        """Whose keys recognize a write again. A replay is batched differently, so a batch's own rarely can."""
        found = {id(origin): origin for reference in references for origin in self.members.get(reference, ())}
        return next(iter(found.values())) if len(found) == 1 else self

    def names_and_places(self, connection: Connection, target: int) -> tuple[list[str], list[tuple[Any, ...]]]:
        """What earlier keys of a write to this channel or workflow may have been made with. New ones use the first."""
        if target not in self._histories:
            self._histories |= naming.histories(connection, [target, *self.place[:1]])
        own = self._histories.get(self.place[0]) if self.place else None
        merged = [(handler_id, *self.place[1:]) for handler_id in own.merged_ids] if own else []
        return self._histories[target].key_names, [self.place, *merged]


def lineage_of(parent: str, place: tuple[Any, ...], content: str, ordinal: int) -> str:
    """Of an event or a run. `content` is a digest of its name and its stored text."""
    return digest(parent, place, (content,), ordinal)


def id_of(connection: Connection, registry: Registry, handler: Handler) -> int:
    """Application code may write to a channel or workflow before any worker has recorded it."""
    if handler.id:
        return handler.id
    together = [Named(each.name, each.options.aliases) for each in registry if each.kind is handler.kind]
    return naming.find_or_add(connection, handler.kind, handler.name, together)
