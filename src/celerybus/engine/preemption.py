"""Flags in shared memory, which tell a pool process at no cost what is wanted of it, such as to give way or to stop."""

import math
import time

from celerybus.model.priorities import LEVELS

_ABORTED, _AWAITED, _IDLE = range(len(LEVELS), len(LEVELS) + 3)
_LONGEST_WAIT, _POLL = 0.01, 0.0002


class PreemptionFlags:
    CELLS = _IDLE + 1

    def __init__(self) -> None:
        # For each level, in their order: when work that is more urgent was last flagged. Three more cells follow:
        # when the worker aborted, until when wake-ups are awaited, and how many processes are idle.
        self.overtaken_at = memoryview(bytearray(8 * self.CELLS)).cast("d")

    def share(self, cells: "memoryview[float]") -> None:
        self.overtaken_at = cells

    def flag_urgent(self, level: int) -> None:
        """Work at this level is due, so slices at the less urgent levels give way."""
        if not self.stopping:
            for index in range(LEVELS.index(level) + 1, len(LEVELS)):
                self.overtaken_at[index] = time.monotonic()

    def flag_urgent_early(self, level: int) -> None:
        """For events that are still being fanned out, since slices take about as long to give way."""
        self.overtaken_at[_AWAITED] = time.monotonic() + _LONGEST_WAIT
        self.flag_urgent(level)

    def wake_ups_are_out(self) -> None:
        self.overtaken_at[_AWAITED] = 0.0

    def await_wake_ups(self) -> None:
        """After an early flag: a process that is free too soon would only be handed less urgent work again."""
        while time.monotonic() < self.overtaken_at[_AWAITED]:
            time.sleep(_POLL)

    @property
    def idle_processes(self) -> int:
        """Of the worker's pool, when it last took a wake-up. On the threads pool they are threads."""
        return int(self.overtaken_at[_IDLE])

    @idle_processes.setter
    def idle_processes(self, number: int) -> None:
        self.overtaken_at[_IDLE] = max(number, 0)

    def stop(self) -> None:
        for index in range(len(LEVELS)):
            self.overtaken_at[index] = math.inf

    @property
    def stopping(self) -> bool:
        return self.overtaken_at[0] == math.inf

    def abort(self) -> None:
        """The worker is about to signal a pool process, which must then end at once and not finish its call."""
        self.overtaken_at[_ABORTED] = time.monotonic()

    @property
    def aborted(self) -> bool:
        return time.monotonic() - self.overtaken_at[_ABORTED] < 2
