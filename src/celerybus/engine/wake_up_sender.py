"""Publishes wake-ups. They are only hints: the dispatcher makes up for any that is lost."""

import threading
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, RootTransaction, event

from celerybus.engine.background import BackgroundLoop
from celerybus.engine.preemption import PreemptionFlags
from celerybus.store import handlers, wake_ups
from celerybus.store.database import Database
from celerybus.store.wake_ups import Lane, WakeUp

# The lanes of this made-up handler carry announcements, and not wake-ups.
NEW_EVENTS = 0

_BURST_GAP = 0.003
_BURST_PAUSE = 0.015
_COMMIT_POLL = 0.0005
_DISPATCHER_SUFFICES = 1.0


class Publisher(Protocol):
    """None of these raises, or waits long, when the broker is away."""

    def wake(self, wake_ups: Sequence[tuple[str, str, WakeUp]]) -> None: ...
    def announce_events(self, level: int) -> None: ...
    def waiting_at(self, level: int) -> int | None: ...


class WakeUpSender:
    def __init__(self, database: Database, publisher: Publisher, preemption: PreemptionFlags) -> None:
        self._database, self.publisher, self._preemption = database, publisher, preemption
        self._owners: dict[int, tuple[str, str]] = {}
        self._due: dict[Lane, float] = {}
        self._committing: list[tuple[RootTransaction | None, set[Lane]]] = []
        self._uncommitted: WeakKeyDictionary[Connection, set[Lane]] = WeakKeyDictionary()
        self._changing = threading.Lock()
        self._flushing = threading.Lock()
        self._published_at = 0.0
        self._background: BackgroundLoop | None = None

    def publish(self, reserved: Iterable[WakeUp]) -> None:
        if by_level := sorted(reserved, key=lambda each: each.lane.level):
            self.publisher.wake([(*owner, each) for each in by_level if (owner := self._owner(each.lane.handler_id))])
            self._preemption.flag_urgent(by_level[0].lane.level)

    def _owner(self, handler_id: int) -> tuple[str, str] | None:
        if handler_id not in self._owners:
            with self._database.transaction(writes=False) as connection:
                self._owners |= handlers.kinds_and_names(connection)
        return self._owners.get(handler_id)

    def forget_names(self) -> None:
        self._owners = {}

    def now(self, lanes: Collection[Lane]) -> None:
        if levels := [lane.level for lane in lanes if lane.handler_id == NEW_EVENTS]:
            self.publisher.announce_events(max(levels))
        if lanes := [lane for lane in lanes if lane.handler_id != NEW_EVENTS]:
            with self._database.contended(durable=False) as connection:
                reserved = wake_ups.reserve(connection, lanes)
            self.publish(reserved)

    def later(self, lane: Lane, delay: float = 0.0) -> None:
        """From a background thread, so the caller never waits for the broker."""
        if delay < _DISPATCHER_SUFFICES:
            at = time.monotonic() + delay
            with self._changing:
                sooner = at < self._due.get(lane, at + 1)
                if sooner:
                    self._due[lane] = at
            if sooner:
                self._poke()

    def after_commit(self, connection: Connection, lane: Lane) -> None:
        lanes = self._uncommitted.get(connection)
        if lanes is None:
            lanes = self._uncommitted[connection] = set()
            event.listen(connection, "commit", self._on_commit)
        lanes.add(lane)

    def _on_commit(self, connection: Connection) -> None:
        """SQLAlchemy tells of a commit only before it, so the thread waits for the transaction to end."""
        if lanes := self._uncommitted[connection]:
            self._uncommitted[connection] = set()
            with self._changing:
                self._committing.append((connection.get_transaction(), lanes))
            self._poke()

    def _poke(self) -> None:
        if self._background is None:
            with self._changing:
                self._background = self._background or BackgroundLoop("wake_up_sender", self._step).start()
        self._background.poke()

    def flush(self) -> bool:
        """Publish what is due, and say whether anything was."""
        with self._flushing:
            moment = time.monotonic()
            with self._changing:
                lanes = {lane for lane, at in self._due.items() if at <= moment}
                self._due = {lane: at for lane, at in self._due.items() if at > moment}
                committing, self._committing = self._committing, []
                for transaction, theirs in committing:
                    if transaction is not None and transaction.is_active:
                        self._committing.append((transaction, theirs))
                    else:
                        lanes |= theirs
            self.now(lanes)
        return bool(lanes)

    def _step(self) -> float | None:
        in_a_burst = time.monotonic() - self._published_at < _BURST_GAP
        if self.flush():
            if in_a_burst:
                time.sleep(_BURST_PAUSE)  # so that the next wake-up stands for many
            self._published_at = time.monotonic()
        with self._changing:
            if self._committing:
                return _COMMIT_POLL
            return min((max(at - time.monotonic(), 0) for at in self._due.values()), default=None)

    def stop(self) -> None:
        if self._background:
            self._background.stop()
