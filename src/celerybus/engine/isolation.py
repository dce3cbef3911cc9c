"""Keeps one delivery's doings from reaching another in the same process."""

import decimal
import threading
import time
from contextvars import Context, copy_context

_ALONE_IN_A_SHARED_PROCESS = 10.0  # seconds


def clean_context() -> Context:
    """What a call sets in it, a tenant or the precision of decimals, is gone when the call ends."""
    context = copy_context()
    context.run(decimal.setcontext, decimal.getcontext().copy())
    return context


class Quarantine:
    """A delivery that may be killing processes gets one to itself, so that no other is blamed or harmed."""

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
