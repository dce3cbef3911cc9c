"""What the engine knows of a subscriber, channel, job or workflow, apart from how to call it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar

from sqlalchemy import Connection

from celerybus.engine.functions import is_async
from celerybus.model.causes import Cause
from celerybus.model.errors import BusError
from celerybus.model.options import Common, Retry
from celerybus.store.handlers import Description
from celerybus.store.tables import Kind


class Definition(ABC):
    kind: ClassVar[Kind]
    records_each: ClassVar[bool] = False  # whether an attempt's end is recorded before the next one starts

    patterns: Collection[str] = ()

    def __init__(self, function: Callable[..., Any], options: Common) -> None:
        self.function = function
        self.options = options
        self.name = options.name
        self.flow = options.flow
        self.is_async = is_async(function)
        if self.is_async and (options.threads or 1) > 1:
            raise BusError(
                f"The {self} is `async def`, so its calls run side by side without threads=. "
                "To limit them, use concurrency=."
            )
        # Set when the handlers are recorded:
        self.id = 0
        self.retry = Retry()

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def threads(self, default: int) -> int:
        """How many calls it makes side by side in each process, each on a thread."""
        return 1 if self.is_async else self.options.threads or default

    def prepare(self, default: Retry) -> None:
        """Called once all packages are imported. Raises a BusError for a mistake that must stop the start."""
        self.retry = default.overridden(self.options.retry)

    def describe(self) -> Description:
        longest_wait = max(self.flow.rate.period if self.flow.rate else 0, self.flow.batch_wait) or None
        return Description(
            self.kind,
            self.name,
            self.options.aliases,
            self.options.priority,
            longest_wait=longest_wait,
            rate_calls=self.flow.rate.calls if self.flow.rate else None,
            flow=self.flow,
        )

    @abstractmethod
    def load(self, connection: Connection, subjects: list[int]) -> Sequence[Sequence[Any]]:
        """What the handler needs of each subject, with the subject first. It becomes `attempt.work`."""

    @abstractmethod
    def identify(self, work: Any) -> dict[str, str | None]:
        """The ids for an attempt's log line, `event_id` among them."""

    def cause_of(self, work: Any) -> Cause:
        """What led to this work, for whatever it goes on to emit, send or start."""
        return Cause.load(work.cause)

    def stored_texts(self, work: Any) -> Iterator[str]:
        """The payloads whose secrets must be kept out of errors."""
        yield from ()
