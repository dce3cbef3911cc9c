"""What holds a handler's deliveries back, across all workers."""

from collections.abc import Mapping
from dataclasses import dataclass

from celerybus.model.errors import BusError
from celerybus.model.names import matches, specificity
from celerybus.model.rates import Rate

EVERY_EVENT = "*"


@dataclass(frozen=True, slots=True)
class Limit:
    """One concurrency and one rate for several handlers. `bus.limit` makes it."""

    name: str
    concurrency: int | None
    rate: Rate | None


@dataclass(frozen=True, slots=True)
class Partitioning:
    kind: str  # of the handler
    fields: tuple[tuple[str, str], ...]  # each event pattern with its field; other handlers have only EVERY_EVENT
    concurrency: int | None = None
    rate: Rate | None = None

    def __post_init__(self) -> None:
        for _, field in self.fields:
            if "." in field:  # no payload would have it, so all tenants would share one partition and its limits
                raise BusError(
                    f"partition cannot be a nested field, as {field!r} is. "
                    f"Give the value a top-level field of its own, such as {field.replace('.', '_')!r}."
                )


def field_for(fields: Mapping[str, str | None], event: str) -> str | None:
    """That of the most specific pattern which matches the event's name."""
    matching = [pattern for pattern in fields if matches(pattern, event)]
    return fields[max(matching, key=specificity)] if matching else None


@dataclass(frozen=True, slots=True)
class Flow:
    """A handler's options for keys, limits, batches and partitions."""

    keyed: bool = False
    concurrency: int | None = None  # no more than that of its shared limit
    rate: Rate | None = None  # its own, or else that of its shared limit
    batch_size: int | None = None
    batch_wait: float = 0.0
    limit: Limit | None = None
    partitioning: Partitioning | None = None

    @property
    def exclusive(self) -> bool:
        """Under a key, a concurrency or a rate, a claim takes the handler's lock, to see what the others hold."""
        limits_partitions = self.partitioning is not None and self.partitioning.concurrency is not None
        return self.keyed or self.concurrency is not None or limits_partitions or self.has_rate

    @property
    def has_rate(self) -> bool:
        """Whether each call must be counted by a claim."""
        return self.rate is not None or (self.partitioning is not None and self.partitioning.rate is not None)
