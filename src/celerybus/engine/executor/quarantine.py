"""Gives a delivery that may be killing processes one to itself, so that no other is blamed or harmed."""

import threading
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from celerybus.store.crashes import SUSPECT

_ALONE_IN_A_SHARED_PROCESS = 10.0  # seconds
# One kill of a worker gives a strike to all of its async calls, so it takes one more to make them suspects.
_ASYNC_SUSPECT = SUSPECT + 1
_GROUPS = (100, 16, 4, 1)  # from the first strike of a suspect on


def is_suspect(row: Any, *, is_async: bool) -> bool:
    return bool(row.strikes >= (_ASYNC_SUSPECT if is_async and not row.crashes else SUSPECT))


def suspects_together(rows: Sequence[Any]) -> int:
    """How many async suspects, from the first, share a quarantine.

    Most are bystanders, and one at a time they would take long. So a group shrinks only as it goes on dying.
    """
    strikes = rows[0].strikes
    alike = list(takewhile(lambda row: row.strikes == strikes and not row.crashes, rows))
    return min(len(alike), _GROUPS[min(strikes - _ASYNC_SUSPECT, len(_GROUPS) - 1)]) if alike else 1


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
