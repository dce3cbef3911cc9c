"""A background thread that repeats one step."""

import logging
import threading
from collections.abc import Callable

from celerybus.engine import troubles
from celerybus.store.outages import brief, is_outage

log = logging.getLogger("celerybus")

_AFTER_AN_ERROR = 0.5


class ScanPace:
    """For a repeated scan whose cost grows with the backlog: often while it is cheap, and never a large share."""

    def __init__(self) -> None:
        self._took_before = 0.0

    def pause_after(self, took: float) -> float:
        """Only two slow scans in a row lengthen it. One may have waited for a new connection, or for the GIL."""
        usual, self._took_before = min(took, self._took_before), took
        return min(max(4.0, 200 * usual), 60.0)


class BackgroundLoop:
    """The step returns how long to wait before the next, or None to wait for a poke. No error ends the thread."""

    def __init__(self, name: str, step: Callable[[], float | None], *, first_after: float = 0.0) -> None:
        self._name, self._step, self._first_after = name, step, first_after
        self._poked = threading.Event()
        self._stopped = False
        self._complaint: str | None = None
        self._thread = threading.Thread(target=self._repeat, name=f"celerybus {name}", daemon=True)

    def start(self) -> "BackgroundLoop":
        if self._thread.ident is None:
            self._thread.start()
        return self

    def poke(self) -> None:
        if not self._poked.is_set():
            self._poked.set()

    def ask_to_stop(self) -> None:
        self._stopped = True
        self._poked.set()

    def stop(self) -> None:
        self.ask_to_stop()
        if self._thread.is_alive():
            self._thread.join(timeout=2)

    def step(self) -> float | None:
        try:
            with troubles.watching(self._name):
                wait = self._step()
        except Exception as error:
            if self._complaint != brief(error):  # once, however long it lasts
                self._complaint = brief(error)
                unexpected = not is_outage(error) and not isinstance(error, ConnectionError)
                log.warning("The %s will keep trying: %s", self._name, self._complaint, exc_info=unexpected)
            return _AFTER_AN_ERROR
        self._complaint = None
        return wait

    def _repeat(self) -> None:
        self._poked.wait(self._first_after)
        while not self._stopped:
            self._poked.wait(self.step())
            self._poked.clear()
