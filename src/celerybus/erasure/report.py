"""What an erasure tells its caller."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Unfinished:
    """Work that still needs the person's data, which stays for as long as it does."""

    kind: str  # event, notification, run, tick or schedule
    id: str  # of a schedule: its name
    name: str  # of the event, template, workflow or job
    state: str
    handler: str | None = None  # the subscriber that has yet to finish with an event, or the workflow that may want it
    is_shared: bool = False  # it is about other people too, whose part would end with it
    is_mentioned: bool = True  # if not, it only came of a record that mentions the person


@dataclass(slots=True)
class Erasure:
    """The numbers are of what was erased, or in a dry run of what would be."""

    events: int = 0
    notifications: int = 0
    runs: int = 0
    ticks: int = 0
    traces: int = 0  # errors and other texts that named the person, in records that are otherwise kept
    by_name: dict[str, int] = field(default_factory=dict)  # by event, template, workflow or job
    ended: list[Unfinished] = field(default_factory=list)  # as each was before
    unfinished: list[Unfinished] = field(default_factory=list)
    is_purged: bool = False  # if not, the unused parts of an SQLite file may still hold what was erased
