"""Where the last scan of a queue stopped."""

import time
from collections import deque

Position = tuple[int, int]  # a priority and a seq

START = (0, 0)

_SHORTEST_LIFE, _LONGEST_LIFE = 0.05, 2.0
_SLOW_SCAN = 0.008
_MARGIN = 5000


class Bookmark:
    """Lets a scan skip the dead index entries that finished work leaves at the head of a queue.

    They pile up until the next vacuum, or for as long as any transaction is open. Rows do appear behind a
    bookmark, so it is only a hint: it expires, sooner where a scan from the start is cheap.
    """

    def __init__(self) -> None:
        self._position = self._from = START
        self._began = self._expires = 0.0
        self._wasted = deque([0.0], maxlen=2)  # by the last scans from the start; one alone may be bad luck

    def expire(self) -> None:
        self._expires = 0.0

    def begin(self) -> Position:
        """Where to scan from."""
        self._began = time.monotonic()
        self._from = self._position if self._began < self._expires else START
        self._position = START
        return self._from

    def end(self, last: Position | None, *, full: bool, useful: float) -> bool:
        """Given the last row found, and about how many seconds the rows were worth. Returns whether to scan again."""
        if self._from == START:
            self._wasted.append(time.monotonic() - self._began - useful)
            self._expires = time.monotonic() + min(max(_SHORTEST_LIFE, 50 * min(self._wasted)), _LONGEST_LIFE)
        priority, seq = last or self._from
        if full:
            self._position = priority, seq
            return True
        if min(self._wasted) < _SLOW_SCAN or seq < 2 * _MARGIN:
            return self._from != START  # such a scan knows nothing of what lies before the bookmark
        # Starting afresh each time would take most of the time. The margin is for emits that commit late.
        self._position = (priority, seq - _MARGIN) if last else self._from
        return False
