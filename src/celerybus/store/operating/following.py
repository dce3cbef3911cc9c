"""Reading events as they commit, which on PostgreSQL is not the order of their `seq`."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import Connection, select

from celerybus.store.backends.registry import backend_of
from celerybus.store.operating.paging import AnyRow, last_seq
from celerybus.store.tables import events

BATCH = 1000

_LOOK_BACK = 100_000  # at the start, how far below the newest event an open transaction's events are looked for
_GAPS_AT_ONCE = 100

seq = events.c.seq


class _Gap(NamedTuple):
    """The `seq`s between two that were seen. Only the transactions that were inserting then can fill it."""

    after: int
    before: int
    writers: frozenset[str]


class Follower:
    def __init__(self, connection: Connection) -> None:
        self._last = last_seq(connection, events)
        self._gaps: list[_Gap] = []
        if writers := _writers(connection):
            start = max(0, self._last - _LOOK_BACK)
            seen = connection.scalars(select(seq).where(seq > start, seq <= self._last).order_by(seq))
            self._gaps = _gaps_in([start, *seen], writers)

    def poll(self, connection: Connection) -> list[AnyRow]:
        """What has committed since the last call. If this raises, the next call makes up for it."""
        # Read before the gaps: a transaction that has ended by now has nothing more to show.
        still_open = _writers(connection) if self._gaps else frozenset()
        late = self._in_gaps(connection)
        gaps = [
            smaller
            for after, before, writers in self._gaps
            if writers & still_open
            for smaller in _gaps_in([after, *(row.seq for row in late if after < row.seq < before), before], writers)
        ]
        new = connection.execute(select(events).where(seq > self._last).order_by(seq).limit(BATCH)).all()
        if new and new[-1].seq - self._last > len(new):
            gaps += _gaps_in([self._last, *(row.seq for row in new)], _writers(connection))
        self._gaps, self._last = gaps, new[-1].seq if new else self._last
        return [*late, *new]

    def _in_gaps(self, connection: Connection) -> Sequence[AnyRow]:
        late: list[AnyRow] = []
        for start in range(0, len(self._gaps), _GAPS_AT_ONCE):
            ranges = [seq.between(after + 1, before - 1) for after, before, _ in self._gaps[start:][:_GAPS_AT_ONCE]]
            parts = [select(events).where(each) for each in ranges]
            late += connection.execute(parts[0].union_all(*parts[1:]) if parts[1:] else parts[0])
        return sorted(late, key=lambda row: row.seq)


def _gaps_in(seen: Iterable[int], writers: frozenset[str]) -> list[_Gap]:
    return [_Gap(after, before, writers) for after, before in pairwise(seen) if before - after > 1]


def _writers(connection: Connection) -> frozenset[str]:
    return backend_of(connection).open_writers(connection, events.name)
