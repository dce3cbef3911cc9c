"""Bounds the connections of a process's calls on threads."""

import threading
from collections import defaultdict

from celerybus.engine.attempt import Attempt
from celerybus.engine.definition import Definition


class ThreadConnections:
    def __init__(self, most: int) -> None:
        self._of_process = threading.Semaphore(most)
        # No handler gets all of them, so one that hangs while it holds them does not stop the others.
        self._of_handler: defaultdict[Definition, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(max(1, most * 4 // 5))
        )
        self._holders: set[Attempt] = set()
        self._changing = threading.Lock()

    def take(self, attempt: Attempt) -> None:
        """The wait does not count against the attempt's time limit."""
        with self._changing:
            of_handler = self._of_handler[attempt.handler]
        with attempt.off_the_clock():
            of_handler.acquire()
            self._of_process.acquire()
            self._holders.add(attempt)

    def release(self, attempt: Attempt) -> None:
        """Safe to repeat, as for a call that was given up and then ends."""
        with self._changing:
            if attempt in self._holders:
                self._holders.remove(attempt)
                self._of_process.release()
                self._of_handler[attempt.handler].release()


class ThreadShare:
    """An attempt's turn at them."""

    def __init__(self, connections: ThreadConnections, attempt: Attempt) -> None:
        self._connections, self._attempt = connections, attempt

    def take(self) -> None:
        self._connections.take(self._attempt)

    def release(self) -> None:
        self._connections.release(self._attempt)
