"""The slices that a process is working on. A claim in its name that is not among them is a stray."""

import math
import threading
import time
from collections.abc import Callable, Iterator

from celerybus.engine.attempt import Attempt
from celerybus.engine.background import ScanPace
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.slice import Slice
from celerybus.store import processes, settling
from celerybus.store.database import Database

_CONNECTIONS = 3
_WAIT_FOR_ONE, _WAIT_FOR_ALL = 1.0, 5.0
_AFTER_WAITING_IN_VAIN = 10.0  # or a long call would cost each of many suspects that wait


class OpenSlices:
    """A slice is in it from before its claim is made until after its last delivery is recorded."""

    def __init__(self, quarantine: Quarantine) -> None:
        self.quarantine = quarantine
        self.on_added: Callable[[Slice], None] = lambda added: None
        self.on_abandoned: Callable[[], None] = lambda: None
        # Taken to claim or record slices, so that many handlers or threads do not open a connection each.
        self.connection_permits = threading.Semaphore(_CONNECTIONS)
        self._slices: set[Slice] = set()
        self._waited_in_vain_at = -_AFTER_WAITING_IN_VAIN

    def __iter__(self) -> Iterator[Slice]:
        return iter(self._slices.copy())

    def __bool__(self) -> bool:
        return bool(self._slices)

    def running(self) -> list[tuple[Slice, Attempt]]:
        return [(each, attempt) for each in self for attempt in each.running.copy()]

    def add(self, claiming: Slice) -> None:
        self._slices.add(claiming)
        self.on_added(claiming)

    def remove(self, over: Slice, *, abandoned: bool = False) -> None:
        """The claim of an abandoned slice may still be in the database."""
        self._slices.discard(over)
        if over.is_quarantined:
            over.is_quarantined = False
            self.quarantine.leave()
        if abandoned:
            self.on_abandoned()

    def await_calls(self) -> None:
        """Before a quarantined delivery starts: wait for the calls under way, for as long as they keep ending."""
        began = ended_at = time.monotonic()
        if began - self._waited_in_vain_at < _AFTER_WAITING_IN_VAIN:
            return
        fewest = math.inf
        while not all(each.is_spent for each in self):
            moment = time.monotonic()
            if (left := len(self.running())) < fewest:
                fewest, ended_at = left, moment
            if moment - ended_at > _WAIT_FOR_ONE or moment - began > _WAIT_FOR_ALL:
                self._waited_in_vain_at = moment
                return
            time.sleep(0.005)


class StrayClaims:
    """Frees claims that nobody is working on, as when a commit was in doubt or a backup has been restored."""

    def __init__(self, database: Database, process_id: int, slices: OpenSlices) -> None:
        self._database, self._process_id, self._slices = database, process_id, slices
        self._due, self._pace = 0.0, ScanPace()
        self._is_suspected = False

    def suspect(self) -> None:
        """From any thread: do not wait for the next regular look."""
        self._is_suspected = True

    def free_if_due(self) -> None:
        began = time.monotonic()
        if began < self._due and not self._is_suspected:
            return
        self._due, self._is_suspected = 0.0, False
        with self._database.transaction(writes=False) as connection:
            stored = processes.claims_of(connection, self._process_id)
        live = {each.claim.token for each in self._slices}  # read second, so that it has every claim that is new
        for claim in stored:
            if claim.token not in live:
                with self._database.transaction() as connection:
                    settling.give_back_all(connection, claim)
        self._due = time.monotonic() + self._pace.pause_after(time.monotonic() - began)
