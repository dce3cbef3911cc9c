"""Decides how many deliveries a handler's next claim asks for."""

from celerybus.model.flow import Flow

SLICE_SECONDS = 0.04
LARGEST_SLICE = 2000

# While there is enough for every process, even slow calls are claimed several at a time.
_FEW, _FEW_SECONDS = 8, 0.1
_FASTEST_GROWTH = 100
_ANY_NUMBER = 2**20


class ClaimSizer:
    """A slice aims to take about 40 ms: long enough to be worth a claim, and short enough for others to wait."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._by_time = 1
        self._by_bytes = _ANY_NUMBER
        self.seconds_each: float | None = None
        self.has_backlog = False
        self.at_most: int | None = None  # while deliveries that were in a crash are at the head of the queue

    def size(self, wanted: int | None = None) -> int:
        """A handler whose calls run side by side says how many it wants, by the room that it has."""
        flow = self._flow
        if wanted is None and self.has_backlog and self.seconds_each:
            wanted = max(self._by_time, min(_FEW, int(_FEW_SECONDS / self.seconds_each)))
        size = min(flow.batch_size or wanted or self._by_time, 2 * self._by_bytes, self.at_most or _ANY_NUMBER)
        if flow.rate and not flow.batch_size:
            size = min(size, flow.rate.per_claim)
        return size

    def note_times(self, calls: int, seconds: float) -> None:
        """The size shrinks at once when calls get slower, and grows by degrees."""
        if calls:
            latest = seconds / calls
            self.seconds_each = max(latest, ((self.seconds_each or latest) + latest) / 2, 1e-6)
            fitting = int(SLICE_SECONDS / self.seconds_each)
            self._by_time = max(1, min(fitting, max(self._by_time, calls * _FASTEST_GROWTH), LARGEST_SLICE))

    def note_bytes(self, claimed: int, fitting: int) -> None:
        """Of so many deliveries, only so many had payloads that fit in memory together."""
        self._by_bytes = fitting if fitting < claimed else min(2 * self._by_bytes, _ANY_NUMBER)
