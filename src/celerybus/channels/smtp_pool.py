"""SMTP connections that are kept open between sends."""

import smtplib
import threading
import time
from collections import deque
from contextlib import suppress

from celerybus.model import forks

LONGEST_IDLE = 3.0  # seconds. A provider counts an idle connection too, and every process may have some.


class IdleConnections:
    """Each connection has one user at a time, and only in the process that opened it.

    A deque's pop and append are atomic, so there is no lock for a fork to copy while it is held.
    """

    def __init__(self) -> None:
        self._idle: deque[tuple[smtplib.SMTP, float]] = deque()  # the longest idle first
        self._sweeper: threading.Thread | None = None
        forks.in_child_of(self, type(self)._start_afresh)

    def _start_afresh(self) -> None:
        forks.leave_to_parent(self._idle)
        self._idle = deque()

    def keep(self, smtp: smtplib.SMTP) -> None:
        self._idle.append((smtp, time.monotonic()))
        if self._sweeper is None or not self._sweeper.is_alive():
            self._sweeper = sweeper = threading.Thread(target=self._sweep, name="celerybus idle mail", daemon=True)
            sweeper.start()

    def take(self) -> smtplib.SMTP | None:
        """The one that was used last, so that those which are not needed run out."""
        with suppress(IndexError):
            return self._idle.pop()[0]
        return None

    def _sweep(self) -> None:
        with suppress(IndexError):
            while True:
                if (left := self._idle[0][1] + LONGEST_IDLE - time.monotonic()) > 0:
                    time.sleep(left)
                else:
                    hang_up(self._idle.popleft()[0])

    def close(self) -> None:
        while smtp := self.take():
            hang_up(smtp)


def hang_up(smtp: smtplib.SMTP) -> None:
    """Nothing depends on the answer to QUIT, so it gets a second and may fail."""
    try:
        with suppress(OSError):
            if smtp.sock:
                smtp.sock.settimeout(1)
                smtp.quit()
    finally:
        smtp.close()
