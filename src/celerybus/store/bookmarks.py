"""Where the last scan of a queue stopped."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

START = (0, 0)


class Bookmark:
    """Lets a scan skip the dead index entries that finished work leaves at the head of a queue.

    They pile up until the next vacuum, or for as long as any transaction is open. Rows do appear behind a
    bookmark, so it is only a hint: it expires, sooner where a scan from the start is cheap.
    """

    def __init__(self) -> None:
        self.position = START  # (priority, seq)
        self._expires = 0.0

    def expire(self) -> None:
        self._expires = 0.0

    @contextmanager
    def scan(self) -> Iterator[tuple[int, int]]:
        started = time.monotonic()
        position = self.position if started < self._expires else START
        self.position = START
        yield position
        if position == START:
            ended = time.monotonic()
            self._expires = ended + min(max(0.05, 20 * (ended - started)), 5.0)
