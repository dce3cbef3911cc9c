"""Bounds the connections of a process's calls on threads."""

import threading
from collections import defaultdict

from celerybus.engine.attempt import Attempt
from celerybus.engine.definition import Definition


class ThreadConnections:
    """It keeps no count but the set of holders, so a time limit that interrupts any line here loses none."""

    def __init__(self, most: int, *, has_one_writer: bool) -> None:
        """Where the database has one writer, a handler's calls wait here and not, on the clock, for its lock."""
        # No handler gets all of them, so one that hangs while it holds them does not stop the others.
        self._most, self._most_for_one = most, 1 if has_one_writer else max(1, most * 4 // 5)
        self._holders: set[Attempt] = set()
        self._lock = threading.Lock()
        self._freed: defaultdict[Definition, threading.Condition] = defaultdict(lambda: threading.Condition(self._lock))

    def take(self, attempt: Attempt) -> None:
        """The wait does not count against the attempt's time limit."""
        with self._lock:
            if not self._has_one_for(attempt.handler):
                with attempt.off_the_clock():
                    while not self._has_one_for(attempt.handler):
                        self._freed[attempt.handler].wait(1)
            self._holders.add(attempt)

    def _has_one_for(self, handler: Definition) -> bool:
        taken = len(self._holders)
        return taken < self._most_for_one or (
            taken < self._most and sum(each.handler is handler for each in self._holders) < self._most_for_one
        )

    def release(self, attempt: Attempt) -> None:
        """Safe to repeat, and for an attempt that has none."""
        if attempt in self._holders:
            with self._lock:
                self._holders.discard(attempt)
                for freed in self._freed.values():
                    freed.notify()


class ThreadShare:
    """An attempt's turn at them."""

    def __init__(self, connections: ThreadConnections, attempt: Attempt) -> None:
        self._connections, self._attempt = connections, attempt

    def take(self) -> None:
        self._connections.take(self._attempt)

    def release(self) -> None:
        self._connections.release(self._attempt)
