"""SMTP connections that are kept open between sends."""

import smtplib
import time
from collections import deque
from contextlib import suppress

from celerybus.model import forks

LONGEST_IDLE = 15.0  # seconds; well before a server or firewall silently forgets the connection


class IdleConnections:
    """Each connection has one user at a time, and only in the process that opened it.

    A deque's pop and append are atomic, so there is no lock for a fork to copy while it is held.
    """

    def __init__(self) -> None:
        self._idle: deque[tuple[smtplib.SMTP, float]] = deque()
        forks.in_child_of(self, type(self)._start_afresh)

    def _start_afresh(self) -> None:
        forks.leave_to_parent(self._idle)
        self._idle = deque()

    def keep(self, smtp: smtplib.SMTP) -> None:
        self._idle.append((smtp, time.monotonic()))

    def take(self, longest_idle: float = LONGEST_IDLE) -> smtplib.SMTP | None:
        while True:
            try:
                smtp, idle_since = self._idle.popleft()
            except IndexError:
                return None
            if time.monotonic() - idle_since < longest_idle:
                return smtp
            hang_up(smtp)

    def close(self) -> None:
        self.take(longest_idle=0)


def hang_up(smtp: smtplib.SMTP) -> None:
    """Nothing depends on the answer to QUIT, so it gets a second and may fail."""
    try:
        with suppress(OSError):
            if smtp.sock:
                smtp.sock.settimeout(1)
                smtp.quit()
    finally:
        smtp.close()
