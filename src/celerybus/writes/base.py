"""What the three kinds of write have in common."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from sqlalchemy import Connection

from celerybus import tracing
from celerybus.causes import Cause
from celerybus.names import digest
from celerybus.priorities import Priority
from celerybus.store.wake_ups import Lane

Result_co = TypeVar("Result_co", covariant=True)


class Write(Protocol[Result_co]):
    def to(self, connection: Connection) -> tuple[Result_co, Lane | None]:
        """Insert the rows. Returns the caller's answer, and the lane to wake after the commit."""

    def foreseen(self) -> Result_co:
        """The answer without asking the database, or a BusError if only the database knows it."""


@dataclass(slots=True)
class Origin:
    """The unit of a handler's work from which a write comes. Application code has the empty origin."""

    cause: Cause = field(default_factory=Cause)
    priority: int = Priority.DEFAULT.value
    place: tuple[object, ...] = ()  # the handler, and the step or page in it
    _seen: defaultdict[object, dict[object, int]] = field(default_factory=lambda: defaultdict(dict))

    def replay_key(self, what: tuple[object, ...], variant: object) -> str:
        """Equal when the same delivery does the same again. Each variant of `what` counts as another thing."""
        variants = self._seen[what]
        return digest(self.cause.lineage, self.place, what, variants.setdefault(variant, len(variants)))

    def handed_on(self, *what: object, new_id: str) -> Cause:
        """The cause to store with a new event or run."""
        lineage = self.replay_key((digest(*what),), new_id) if self.place else ""
        return replace(self.cause, lineage=lineage, trace=tracing.current())
