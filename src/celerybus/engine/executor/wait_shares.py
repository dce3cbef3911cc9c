"""Measures how much of their time each handler's calls spend waiting, so that `status` can suggest threads."""

from celerybus.store import statistics
from celerybus.store.database import Database

_ENOUGH = 1.0  # seconds of calls to judge by
_SHORTEST_WAIT = 0.003  # seconds a call. Less than this is the database, or a busy processor.


class WaitShares:
    """The figures are rough, so an update that two threads race for may be lost."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sums: dict[int, tuple[int, float, float]] = {}  # calls, seconds, and seconds on the processor
        self._latest: dict[int, float | None] = {}
        self._stored: dict[int, float | None] = {}

    def add(self, handler_id: int, calls: int, seconds: float, on_processor: float) -> None:
        before = self._sums.pop(handler_id, (0, 0.0, 0.0))
        calls, seconds, on_processor = calls + before[0], seconds + before[1], on_processor + before[2]
        if seconds < _ENOUGH:
            self._sums[handler_id] = calls, seconds, on_processor
        else:
            waited = seconds - on_processor
            self._latest[handler_id] = round(waited / seconds, 1) if waited > calls * _SHORTEST_WAIT else 0.0

    def runs_side_by_side(self, handler_id: int) -> None:
        self._latest[handler_id] = None

    def store_changes(self) -> None:
        for handler_id, share in self._latest.copy().items():
            if self._stored.get(handler_id, -1.0) != share:
                with self._database.transaction() as connection:
                    statistics.set_waiting_share(connection, handler_id, share)
                self._stored[handler_id] = share
