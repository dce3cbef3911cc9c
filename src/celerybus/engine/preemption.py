"""Memory that a worker shares with its children, so that a slice learns for free when to give way."""

import math
import time

from celerybus.model.priorities import LEVELS

_ABORTED, _AWAITED = len(LEVELS), len(LEVELS) + 1
_LONGEST_WAIT, _POLL = 0.01, 0.0002


class PreemptionFlags:
    CELLS = _AWAITED + 1

    def __init__(self) -> None:
        # For each level, when work that is more urgent was last announced.
        self.rung_at = memoryview(bytearray(8 * self.CELLS)).cast("d")

    def share(self, cells: "memoryview[float]") -> None:
        self.rung_at = cells

    def ring(self, level: int) -> None:
        if not self.stopping:
            for place in range(LEVELS.index(level) + 1, len(LEVELS)):
                self.rung_at[place] = time.monotonic()

    def ring_ahead(self, level: int) -> None:
        """For work that is still being made ready, since slices take about as long to give way."""
        self.rung_at[_AWAITED] = time.monotonic() + _LONGEST_WAIT
        self.ring(level)

    def wake_ups_are_out(self) -> None:
        self.rung_at[_AWAITED] = 0.0

    def await_wake_ups(self) -> None:
        """A process that gave way too early would only be handed less urgent work again."""
        while time.monotonic() < self.rung_at[_AWAITED]:
            time.sleep(_POLL)

    def stop(self) -> None:
        for place in range(len(LEVELS)):
            self.rung_at[place] = math.inf

    @property
    def stopping(self) -> bool:
        return self.rung_at[0] == math.inf

    def abort(self) -> None:
        """The worker is about to signal a child, and means it."""
        self.rung_at[_ABORTED] = time.monotonic()

    @property
    def aborted(self) -> bool:
        return time.monotonic() - self.rung_at[_ABORTED] < 2
