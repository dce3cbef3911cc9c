"""Memory that a worker shares with its children, so that a slice learns for free when to give way."""

import math
import mmap
import time

from celerybus.priorities import LEVELS

_ABORTED = len(LEVELS)


class Bell:
    def __init__(self) -> None:
        # For each level, when work that is more urgent was last announced.
        self.rung_at = memoryview(mmap.mmap(-1, 8 * (len(LEVELS) + 1))).cast("d")

    def ring(self, level: int) -> None:
        if not self.stopping:
            for place in range(LEVELS.index(level) + 1, len(LEVELS)):
                self.rung_at[place] = time.monotonic()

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
