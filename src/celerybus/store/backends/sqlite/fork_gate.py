"""Keeps open SQLite files from crossing a fork."""

import threading
from weakref import WeakSet

from sqlalchemy import Engine
from sqlalchemy.pool import ConnectionPoolEntry

from celerybus.model import forks
from celerybus.store.sqlalchemy_internals import InterceptedPool

_LONGEST_WAIT = 35.0  # longer than SQLite waits for a lock


class _Gate:
    """SQLite keeps its locks in process memory, so a child that inherits an open file believes it holds them.

    A fork therefore waits until other threads have returned their connections, and closes them all.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holders: dict[object, int] = {}
        self.forking = False

    def enter(self, record: object) -> None:
        with self.changed:
            if threading.get_ident() not in self.holders.values():
                self.changed.wait_for(lambda: not self.forking)
            self.holders[record] = threading.get_ident()

    def leave(self, record: object) -> None:
        with self.changed:
            self.holders.pop(record, None)
            self.changed.notify_all()

    def close(self) -> None:
        me = threading.get_ident()
        with self.changed:
            self.forking = True
            self.changed.wait_for(lambda: set(self.holders.values()) <= {me}, _LONGEST_WAIT)
        for engine in list(_gated):
            engine.dispose()

    def open(self) -> None:
        with self.changed:
            self.forking = False
            self.changed.notify_all()


_gate = _Gate()
_gated: WeakSet[Engine] = WeakSet()


def close_before_fork(engine: Engine) -> Engine:
    """For an SQLite engine on a `GatedPool`."""
    _gated.add(engine)
    return engine


class GatedPool(InterceptedPool):
    def take(self) -> ConnectionPoolEntry:
        ticket = object()
        _gate.enter(ticket)
        try:
            record = super().take()
            _gate.enter(record)
            return record
        finally:
            _gate.leave(ticket)

    def put_back(self, record: ConnectionPoolEntry) -> None:
        with _gate.changed:
            super().put_back(record)
            _gate.leave(record)


def _start_afresh() -> None:
    global _gate
    _gate = _Gate()


forks.in_parent(before=lambda: _gate.close(), after=lambda: _gate.open())
forks.in_child(_start_afresh)
