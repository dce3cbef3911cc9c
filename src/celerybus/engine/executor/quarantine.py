"""Gives a delivery that may be killing processes one to itself, so that no other is blamed or harmed."""

import threading
import time

_ALONE_IN_A_SHARED_PROCESS = 10.0  # seconds


class Quarantine:
    def __init__(self, *, has_process_to_spare: bool) -> None:
        """Where the process is the whole worker, other work is held off only for a short while."""
        self._longest = float("inf") if has_process_to_spare else _ALONE_IN_A_SHARED_PROCESS
        self._occupied = threading.Lock()
        self._ends = 0.0

    def enter(self) -> bool:
        if entered := self._occupied.acquire(blocking=False):
            self._ends = time.monotonic() + self._longest
        return entered

    def leave(self) -> None:
        self._ends = 0.0
        self._occupied.release()

    @property
    def holds_others_off(self) -> bool:
        return time.monotonic() < self._ends
