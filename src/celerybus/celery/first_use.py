"""Keeps a fork apart from a thread's first use of the broker, which imports its driver.

A child would inherit that half imported, as when gunicorn forks just after its preloaded application has emitted.
"""

import concurrent.futures.thread  # noqa: F401  It adds hooks on fork, which must not happen while a fork waits here.
import threading
from contextlib import suppress

from celerybus.model import forks

_LONGEST_WAIT = 3.0  # by then it is only waiting for a broker that is away

_lock = threading.RLock()


def apart_from_forks() -> "threading.RLock":
    return _lock


def _release() -> None:
    with suppress(RuntimeError):  # the wait was in vain
        _lock.release()


def _renew() -> None:
    global _lock
    _lock = threading.RLock()


forks.in_parent(before=lambda: _lock.acquire(timeout=_LONGEST_WAIT), after=_release)
forks.in_child(_renew)
