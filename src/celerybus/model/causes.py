"""What led to a piece of work. It is handed on to whatever that work emits, sends or starts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from celerybus.model.errors import BusError
from celerybus.model.names import digest
from celerybus.model.outcomes import PermanentError

MAX_CHAIN = 64

# A loop that branches grows too wide long before it grows too long. So once a name has come round
# this often, the events that descend from its first appearance are counted too.
LAPS_BEFORE_COUNTING = 3
MAX_CIRCLING = 10_000

# An event that comes round this slowly is a schedule, such as a daily reminder, and starts a new chain.
UNHURRIED_DELAY = 60.0

_OURS = "celerybus"  # among the trace's headers


class EventLoopError(BusError, PermanentError):
    pass


class Hop(NamedTuple):
    """A handler's emit of an event, or its start of a run."""

    handler_id: int
    turn: str  # a digest of which of the handler's emits and starts it was


@dataclass(frozen=True, slots=True)
class Cause:
    """Ids are new when an event further up the chain is replayed, so events and runs also have two *lineages*.

    `lineage` digests the payloads on the way here, and holds though a replay emits them in another order.
    `ordinal_lineage` digests the hops on the way, and holds though a replay emits other payloads.
    """

    id: str | None = None  # of the event or tick
    correlation_id: str | None = None
    lineage: str = ""
    chain: list[list[str]] = field(default_factory=list)  # [name, id] of each event so far, oldest first
    trace: dict[str, str] = field(default_factory=dict)  # W3C trace context
    ancestry: list[str] = field(default_factory=list)  # the ordinal lineage of each event and run so far
    hops: list[Hop] = field(default_factory=list)  # between those
    # Of an event: for a subscriber that has taken another over, the id under which the other had it.
    handled_as: dict[str, int] = field(default_factory=dict)

    def dump(self) -> str:
        # The first release reads exactly five items, and passes over what it does not know in the last.
        ours = [self.ancestry, self.hops, self.handled_as]
        headers = {**self.trace, _OURS: ours} if any(ours) else self.trace
        return json.dumps([self.id, self.correlation_id, self.lineage, self.chain, headers])

    @classmethod
    def load(cls, text: str | None) -> Self:
        if not text:
            return cls()
        cause_id, correlation_id, lineage, chain, headers = json.loads(text)
        ancestry, hops, handled_as = headers.pop(_OURS, ([], [], {}))
        return cls(cause_id, correlation_id, lineage, chain, headers, ancestry, [*map(Hop._make, hops)], handled_as)

    def first_handled_by(self, handler_id: int) -> int:
        """The id that the subscriber had when it first gave providers a key for this event."""
        while str(handler_id) in self.handled_as:
            handler_id = self.handled_as[str(handler_id)]
        return handler_id

    @property
    def ordinal_lineage(self) -> str:
        return self.ancestry[-1] if self.ancestry else self.lineage

    def retraced(self, ids: Mapping[int, int], skipped: int = 0, start: str | None = None) -> str:
        """The ordinal lineage, had the handlers had these other ids, or the first few hops led to `start`."""
        lineage = start or (self.ancestry[-len(self.hops) - 1] if self.ancestry else self.lineage)
        for handler_id, turn in self.hops[skipped:]:
            lineage = digest(lineage, ids.get(handler_id, handler_id), turn)
        return lineage

    @property
    def stamp(self) -> str:
        """The time in the id that began it all, for ids that are to be the same in a replay."""
        return (self.ancestry[0] if self.ancestry else self.lineage)[-29:-16]

    @property
    def forebears(self) -> set[str]:
        """The ids and lineages of the events whose replay would lead here again."""
        named = {self.id, self.correlation_id, *(event_id for _, event_id in self.chain)}
        return {each for each in (*named, *self.ancestry) if each}

    def extended(self, hop: Hop) -> tuple[list[str], list[Hop]]:
        """The ancestry and the hops after one more. The middle is left out, since delayed events can go on for ever."""
        first, *later = self.ancestry or [self.lineage]
        return [first, *later[-MAX_CHAIN:], digest(self.ordinal_lineage, *hop)], [*self.hops, hop][-MAX_CHAIN:]

    def through(self, name: str, event_id: str, correlation_id: str) -> Self:
        """The cause of whatever a subscriber of this event does."""
        return replace(
            self,
            id=event_id,
            correlation_id=correlation_id,
            lineage=self.lineage or event_id,
            chain=[*self.chain, [name, event_id]],
        )

    def circling_from(self, name: str) -> str | None:
        """The id of the first event with this name, if another would be one lap too many to go uncounted."""
        if len(self.chain) >= MAX_CHAIN:
            raise self.loop(name, f"the chain is {MAX_CHAIN} events long")
        laps = [event_id for earlier, event_id in self.chain if earlier == name]
        return laps[0] if len(laps) >= LAPS_BEFORE_COUNTING else None

    def loop(self, name: str, why: str) -> EventLoopError:
        names = [earlier for earlier, _ in self.chain] + [name]
        shown = names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]
        return EventLoopError(
            f"Stopped an event loop, because {why}: {' -> '.join(shown)}. It began with {self.chain[0][1]}."
        )
