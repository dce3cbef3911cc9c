"""Closes a pool's idle connections once a burst is over, since a server takes only so many."""

import threading

from sqlalchemy import Engine, QueuePool, event

_KEPT = 5
_UNUSED_FOR = 3.0  # seconds


class SurplusCloser:
    """For a pool of unlimited size. One that closed its surplus at once would connect anew for most transactions."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._timer: threading.Timer | None = None
        self._fewest_idle = 0  # since the timer was started
        event.listen(engine, "checkin", self._on_return)

    def _idle(self) -> int:
        pool = self._engine.pool
        return pool.checkedin() if isinstance(pool, QueuePool) else 0

    def _on_return(self, *_: object) -> None:
        idle = self._idle()  # without the one that is coming back
        self._fewest_idle = min(self._fewest_idle, idle)
        if idle >= _KEPT and not (self._timer and self._timer.is_alive()):
            self._watch(idle)

    def _watch(self, idle: int) -> None:
        self._fewest_idle, self._timer = idle, (timer := threading.Timer(_UNUSED_FOR, self._look))
        timer.name, timer.daemon = "celerybus closing of idle connections", True
        timer.start()

    def _look(self) -> None:
        if self._fewest_idle >= _KEPT:
            self._engine.pool.dispose()
        elif (idle := self._idle()) > _KEPT:
            self._watch(idle)
