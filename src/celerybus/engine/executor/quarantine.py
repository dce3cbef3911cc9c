"""Gives a delivery that may be killing processes one to itself, so that no other is blamed or harmed."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from celerybus.store.crashes import SUSPECT

_ALONE_IN_A_SHARED_PROCESS = 10.0  # seconds
# One kill gives a strike to all the calls that run side by side, so it takes one more to make them suspects.
_SUSPECT_AMONG_MANY = SUSPECT + 1
LARGEST_GROUP = 64
_GROUPS = (LARGEST_GROUP, 8, 1)  # for each strike that sets a delivery apart


def is_suspect(row: Any, *, side_by_side: bool) -> bool:
    return bool(row.strikes >= (_SUSPECT_AMONG_MANY if side_by_side and not row.crashes else SUSPECT))


def group_size(row: Any, *, side_by_side: bool) -> int | None:
    """How many like it may run together, or None if it is not set apart.

    Most that were in a crash are bystanders, and one at a time they would take long. So a group shrinks only as it
    goes on dying. A delivery that has been charged runs alone.
    """
    if row.crashes and row.strikes:
        return 1
    deaths = row.strikes - (_SUSPECT_AMONG_MANY - 1 if side_by_side else 0)
    return _GROUPS[min(deaths, len(_GROUPS)) - 1] if deaths > 0 else None


def first_group(rows: Sequence[Any], *, side_by_side: bool) -> Sequence[Any]:
    """The first row, and those like it wherever they stand. None passes another of its key."""
    size = group_size(rows[0], side_by_side=side_by_side)
    group, passed_keys = [], set()
    for row in rows:
        if group_size(row, side_by_side=side_by_side) == size and row.key not in passed_keys:
            group.append(row)
        elif row.key is not None:
            passed_keys.add(row.key)
    return group[:size]


class Quarantine:
    def __init__(self, *, has_process_to_spare: bool, count_held: Callable[[int], None] = lambda change: None) -> None:
        """Where the process is the whole worker, other work is held off only for a short while."""
        self._longest = float("inf") if has_process_to_spare else _ALONE_IN_A_SHARED_PROCESS
        self._occupied = threading.Lock()
        self._count_held = count_held
        self._ends = 0.0

    def enter(self) -> bool:
        if entered := self._occupied.acquire(blocking=False):
            self._ends = time.monotonic() + self._longest
            self._count_held(+1)
        return entered

    def leave(self) -> None:
        self._ends = 0.0
        self._count_held(-1)
        self._occupied.release()

    @property
    def holds_others_off(self) -> bool:
        return time.monotonic() < self._ends
