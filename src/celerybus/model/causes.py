"""What led to a piece of work. It is handed on to whatever that work emits, sends or starts."""

import json
from dataclasses import dataclass, field, replace
from typing import Self

from celerybus.model.errors import BusError
from celerybus.model.outcomes import PermanentError

MAX_CHAIN = 64

# A loop that branches grows too wide long before it grows too long. So once a name has come round
# this often, the events that descend from its first appearance are counted too.
LAPS_BEFORE_COUNTING = 3
MAX_CIRCLING = 10_000

# An event that comes round this slowly is a schedule, such as a daily reminder, and starts a new chain.
UNHURRIED_DELAY = 60.0

_ANCESTRY = "celerybus-ancestry"


class EventLoopError(BusError, PermanentError):
    pass


@dataclass(frozen=True, slots=True)
class Cause:
    id: str | None = None  # of the event or tick
    correlation_id: str | None = None
    # Unlike ids, this is the same again when an event further up the chain is replayed.
    lineage: str = ""
    chain: list[list[str]] = field(default_factory=list)  # [name, id] of each event so far, oldest first
    trace: dict[str, str] = field(default_factory=dict)  # W3C trace context
    ancestry: list[str] = field(default_factory=list)  # the ordinal lineage of each event and run so far

    def dump(self) -> str:
        # The first release reads exactly five items, and passes over what it does not know in the last.
        headers = {**self.trace, _ANCESTRY: " ".join(self.ancestry)} if self.ancestry else self.trace
        return json.dumps([self.id, self.correlation_id, self.lineage, self.chain, headers])

    @classmethod
    def load(cls, text: str | None) -> Self:
        if not text:
            return cls()
        cause_id, correlation_id, lineage, chain, headers = json.loads(text)
        return cls(cause_id, correlation_id, lineage, chain, headers, headers.pop(_ANCESTRY, "").split())

    @property
    def ordinal_lineage(self) -> str:
        """Goes by each event's name and turn, not its payload, so it holds though a replay's payloads are others."""
        return self.ancestry[-1] if self.ancestry else self.lineage

    @property
    def stamp(self) -> str:
        """The time in the id that began it all, for ids that are to be the same in a replay."""
        return (self.ancestry[0] if self.ancestry else self.lineage)[-29:-16]

    @property
    def forebears(self) -> set[str]:
        """The ids and lineages of the events whose replay would lead here again."""
        named = {self.id, self.correlation_id, *(event_id for _, event_id in self.chain)}
        return {each for each in (*named, *self.ancestry) if each}

    def ancestry_of(self, descendant: str) -> list[str]:
        first, *later = self.ancestry or [self.lineage]
        return [first, *later[-MAX_CHAIN:], descendant]  # delayed events can go on for ever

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
