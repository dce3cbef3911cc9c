"""Where the last scan of a queue stopped."""

import time
from collections import deque

Position = tuple[float, ...]  # a priority, and then the values that order a queue within it

START = (0, 0)

_SHORTEST_LIFE, _LONGEST_LIFE = 0.05, 2.0
_SLOW_SCAN = 0.008


class ScanCursor:
    """Lets a scan skip the dead index entries that finished work leaves at the head of a queue.

    They pile up until the next vacuum, or for as long as any transaction is open. Rows do appear behind a
    cursor, so it is only a hint: it expires, sooner where a scan from the start is cheap.
    """

    def __init__(self, margin: float = 5000) -> None:
        """Rows that commit late are looked for as far as `margin` behind the cursor."""
        self._margin = margin
        self._position: Position = START
        self._from: Position = START
        self._began = self._expires = 0.0
        self._rewinds = False
        self._from_start = deque([0.0], maxlen=2)  # how long the last such scans took; one alone may be bad luck
        self._from_here = 0.0  # how long the last scan from the cursor took: mostly the round trip

    @property
    def _dead_entries_take(self) -> float:
        return min(self._from_start) - self._from_here

    def rewind(self) -> None:
        """From any thread."""
        self._rewinds = True

    def begin(self) -> Position:
        """Where to scan from."""
        self._began = time.monotonic()
        self._from = self._position if self._began < self._expires else START
        if self._rewinds:
            self._rewinds, self._from = False, START
        self._position = START
        return self._from

    def end(self, last: Position | None, *, full: bool, expected: bool, useful: float) -> bool:
        """Returns whether to scan again.

        It is given the last row found, whether any was expected, and about how many seconds the rows were worth.
        """
        took = max(0.0, time.monotonic() - self._began - useful)
        if self._from == START:
            self._from_start.append(took)
            self._expires = time.monotonic() + min(max(_SHORTEST_LIFE, 50 * self._dead_entries_take), _LONGEST_LIFE)
        else:
            self._from_here = took
        if full and last:
            self._position = last
            return True
        if (last or not expected) and self._stay_near(last):
            return False
        return self._from != START  # such a scan knows nothing of what lies before the cursor

    def _stay_near(self, last: Position | None) -> bool:
        """Keep the cursor near `last` for the next scan, if scanning from the start has become slow."""
        priority, reached, *_ = last or self._from
        if self._dead_entries_take < _SLOW_SCAN or reached < 2 * self._margin:
            return False
        self._position = (priority, reached - self._margin) if last else self._from
        return True
