"""Where an emit, a notification or a start comes from, which is what lets a replay recognize it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any, NamedTuple

from sqlalchemy import Connection

from celerybus.engine.handler import Handler, Registry
from celerybus.model import tracing
from celerybus.model.causes import Cause, Hop
from celerybus.model.matching import Likenesses, Matcher
from celerybus.model.names import digest
from celerybus.model.priorities import Priority
from celerybus.store import first_release, naming
from celerybus.store.first_release import Trail
from celerybus.store.naming import Named

_MOST_COMBINATIONS = 64  # of the ids that the merged handlers in one chain have had

Scope = tuple[Any, ...]  # a handler's id, and the step or page in it


class Source(NamedTuple):
    """What the key of a notification or a run is made from, besides its own contents. See `Cause` for the lineages."""

    lineage: str
    ordinal_lineage: str
    scope: Scope


class Past(NamedTuple):
    """All that an earlier pass may have made its keys from. New keys use the first of each list."""

    names: list[str]  # of the channel or workflow
    scopes: list[Scope]
    sources: list[Source]
    trail: Trail | None  # if the earlier pass may have been the first release's


@dataclass(slots=True)
class Origin:
    """The part of a handler's work from which a write comes. Application code has the empty origin."""

    cause: Cause = field(default_factory=Cause)
    priority: int = Priority.DEFAULT.value
    scope: Scope = ()
    # Of a batch: for each id in its events' payloads, the origins of the events that have it.
    members: Mapping[str, list["Origin"]] = field(default_factory=dict)
    _seen: defaultdict[object, dict[object, int]] = field(default_factory=lambda: defaultdict(dict))
    # The turn of each notification so far, by a digest of all that it holds.
    notice_turns: dict[str, int] = field(default_factory=dict)
    _pasts: dict[int, Past] = field(default_factory=dict)
    _matchers: dict[object, Matcher] = field(default_factory=dict)

    def ordinal(self, what: object, variant: object) -> int:
        """Each variant of `what` counts as another thing, numbered as they come."""
        variants = self._seen[what]
        return variants.setdefault(variant, len(variants))

    def handed_on(self, content: str, ordinal: int, keyed_by: "Origin", turn: object) -> Cause:
        """The cause to store with a new event or run.

        `content` digests its name and stored text, and `ordinal` counts those that had the same. `turn` tells it
        from all else in the scope of `keyed_by`, whatever the payloads on the way have been.
        """
        cause = replace(self.cause, lineage="", ancestry=[], hops=[], handled_as={}, trace=tracing.current())
        if not self.scope:
            return cause
        ancestry, hops = keyed_by.extended(turn)
        lineage = lineage_of(self.cause.lineage, self.scope, content, ordinal)
        return replace(cause, lineage=lineage, ancestry=ancestry, hops=hops)

    def extended(self, turn: object) -> tuple[list[str], list[Hop]]:
        """The ancestry and the hops of the event or run that has this turn."""
        handler_id, *part = self.scope
        return self.cause.extended(Hop(handler_id, digest(part, turn)[:16]))

    def matcher(self, kind: object, look_up: Callable[[range], Mapping[int, Iterable[Likenesses]]]) -> Matcher:
        if kind not in self._matchers:
            self._matchers[kind] = Matcher(look_up)
        return self._matchers[kind]

    def keyed_by(self, references: Collection[str]) -> "Origin":
        """In a batch, the one event that these ids single out, because a replay is batched differently."""
        having = (self.members.get(reference, ()) for reference in references)
        found = {id(origins[0]): origins[0] for origins in having if len(origins) == 1}
        return next(iter(found.values())) if len(found) == 1 else self

    def past(self, connection: Connection, target_id: int) -> Past:
        """For a write to this channel or workflow."""
        if target_id not in self._pasts:
            self._pasts[target_id] = self._read_past(connection, target_id)
        return self._pasts[target_id]

    def _read_past(self, connection: Connection, target_id: int) -> Past:
        cause = self.cause
        passed = {*self.scope[:1], *(hop.handler_id for hop in cause.hops)}
        histories = naming.histories(connection, {target_id, *passed})
        # A handler that has taken another over may have done the same work under the other's id.
        merged = {each: [each, *histories[each].merged_ids] for each in passed & histories.keys()}
        trail = first_release.trail(connection, cause)
        starts = [(0, None), *(trail.lineages if trail else ())]
        scopes, sources = [], []
        for chosen in islice(product(*merged.values()), _MOST_COMBINATIONS):
            ids = dict(zip(merged, chosen, strict=True))
            scope = (*(ids.get(each, each) for each in self.scope[:1]), *self.scope[1:])
            scopes.append(scope)
            sources += [Source(cause.lineage, cause.retraced(ids, *start), scope) for start in starts]
        return Past(histories[target_id].key_names, scopes, sources, trail)


def lineage_of(parent: str, scope: Scope, content: str, ordinal: int) -> str:
    """Of an event or a run. Stored keys depend on this very form."""
    return digest(parent, scope, (content,), ordinal)


def id_of(connection: Connection, registry: Registry, handler: Handler) -> int:
    """Application code may write to a channel or workflow before any worker has recorded it."""
    if handler.id:
        return handler.id
    together = [Named(each.name, each.options.aliases) for each in registry if each.kind is handler.kind]
    return naming.find_or_add(connection, handler.kind, handler.name, together)
