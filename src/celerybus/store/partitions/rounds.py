"""One claim's pass along the queue of turns. The caller must have the handler's lock."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from celerybus.model.flow import Flow
from celerybus.model.rates import RateWindow
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import d
from celerybus.store.partitions import labels, sorting, turns, windows
from celerybus.store.partitions.sharing import shares
from celerybus.store.tables import Kind
from celerybus.store.wake_ups import Lane

# A claim of more deliveries than this has quick calls, and gives each turn several, since a turn has its own cost.
_TURNS_IN_A_CLAIM = 32
# Calls that run in turn make a newcomer wait for their whole slice, so one partition alone fills only this part of it.
_OF_A_SLICE = 4
_SPARE_TURNS = 8  # are read too, in case some are throttled
_SORTED_IN_A_CLAIM = 250
_WHILE_LOCKED = 0.1  # seconds until the next try at a turn whose deliveries another transaction has locked
_SHORTEST_WAIT = 0.01
_ANY_NUMBER = 2**31

_RUNNING = Statement(
    select(d.partition_id, d.counted, func.count())
    .where(d.handler_id == bindparam("handler"), d.counted.is_not(None))
    .group_by(d.partition_id, d.counted, d.claim)
)


def counts_as_one_call(flow: Flow, *, one_by_one: bool) -> bool:
    """Whether a claim's deliveries of one partition are one call at a time. A run may leave its slice for the loop."""
    return one_by_one and flow.partitioning is not None and flow.partitioning.kind != Kind.WORKFLOW


def running(connection: Connection, handler_id: int) -> Counter[int]:
    """How many calls each partition has under way."""
    calls: Counter[int] = Counter()
    for partition_id, each_is_a_call, number in _RUNNING.rows(connection, handler=handler_id):
        if partition_id is not None:
            calls[partition_id] += number if each_is_a_call else 1
    return calls


class Round:
    def __init__(self, connection: Connection, lane: Lane, flow: Flow, size: int, *, one_by_one: bool) -> None:
        """Decides the `shares`. The caller claims them, and then calls `end`."""
        assert flow.partitioning is not None
        self._connection, self._handler_id, self._flow, self._size = connection, lane.handler_id, flow, size
        self._concurrency, self._rate = flow.partitioning.concurrency, flow.partitioning.rate
        self._is_one_call = counts_as_one_call(flow, one_by_one=one_by_one)
        self._longest_turn = math.ceil(size / _OF_A_SLICE) if one_by_one and not flow.batch_size else size
        self._has_no_limits = not (self._concurrency or self._rate or flow.batch_wait)  # which saves asking each turn
        self._scheme = labels.scheme_of(flow)
        self._lane = {"handler": lane.handler_id, "scheme": self._scheme, "up_to": int(lane.level)}
        self.shares: dict[int, int] = {}  # how many deliveries to claim, by turn, in their order
        self._given: Counter[int] = Counter()  # the same by partition

        unsorted = sorting.unsorted(connection, lane.handler_id, _SORTED_IN_A_CLAIM)
        self._running = running(connection, lane.handler_id) if self._concurrency else Counter()
        if unsorted:
            sorting.sort(connection, lane.handler_id, flow, unsorted)
        self._has_unsorted = len(unsorted) == _SORTED_IN_A_CLAIM
        self._look(min(size, _TURNS_IN_A_CLAIM) + _SPARE_TURNS)
        if self._has_unread and not flow.batch_size and self._given.total() < size > _TURNS_IN_A_CLAIM:
            self._look(size + _SPARE_TURNS)  # the partitions have few deliveries each

    def _look(self, most: int) -> None:
        flow, limit = self._flow, self._concurrency
        full = [each for each, calls in self._running.items() if limit and calls >= limit]
        how = {"has_rate": self._rate is not None, "gathers": flow.batch_wait > 0}
        due = turns.due(self._connection, self._lane, most, full, **how)
        self.now, *openings = turns.clock(self._connection, self._lane)[0]
        self._openings: list[float] = [each for each in openings if each is not None]
        self._turns: list[Any] = []
        self._windows: dict[int, RateWindow] = {}
        self.shares, self._given, self._has_unread = {}, Counter(), False
        for _, group in groupby(sorted(due), attrgetter("level")):
            at_level = list(group)
            self._turns += at_level
            self._share_among(at_level)
            if len(at_level) == most:  # those that were not read come before any less urgent
                self._has_unread = True
                break

    def _share_among(self, due: list[Any]) -> None:
        if self._rate:
            self._windows |= {each.partition_id: RateWindow(self._rate, each.recent_calls, self.now) for each in due}
        if self._has_no_limits:
            wanted = [min(max(turn.waiting, 1), self._longest_turn) for turn in due]
        else:
            wanted = [min(max(turn.waiting, 1), self._room(turn)) for turn in due]
        given, left = self._given, self._size - self._given.total()
        if self._flow.batch_size:  # a batch is of one partition
            first = None if self.shares else next((index for index, number in enumerate(wanted) if number), None)
            wanted = [number if index == first else 0 for index, number in enumerate(wanted)]
        for turn, share in zip(due, shares(wanted, left, max(1, self._size // _TURNS_IN_A_CLAIM)), strict=True):
            if share:
                self.shares[turn.id] = share
                given[turn.partition_id] = given.get(turn.partition_id, 0) + share

    def _room(self, turn: Any) -> int:
        """How many more of its deliveries this claim may have."""
        given, room = self._given[turn.partition_id], self._longest_turn
        if self._is_gathering(turn):
            return 0
        if self._concurrency and not self._is_one_call:
            room = min(room, self._concurrency - self._running[turn.partition_id] - given)
        if window := self._windows.get(turn.partition_id):
            room = min(room, window.room * _ANY_NUMBER if self._flow.batch_size else window.room - given)
        return room

    def _is_gathering(self, turn: Any) -> bool:
        return turn.waited is not None and turn.waiting < self._size and turn.waited < self._flow.batch_wait

    @property
    def spent_at(self) -> float | None:
        """When each delivery is counted against its partition's rate, if each is a call of its own."""
        return self.now if self._rate and not self._flow.batch_size else None

    def in_order(self, rows: Sequence[Any]) -> list[Any]:
        """By level, then one of each partition, smallest first. Those that were in a crash lead, as in any claim."""
        standings = {turn.id: (turn.level, turn.waiting, index) for index, turn in enumerate(self._turns)}
        ranks, ranked = dict.fromkeys(standings, 0), []
        for row in sorted(rows):
            level, waiting, index = standings[turn_id := row.turn_id]
            ranked.append((not row.strikes, level, ranks[turn_id], waiting, index, row))
            ranks[turn_id] += 1
        return [each[-1] for each in sorted(ranked)]

    def end(self, taken: Sequence[Any], kept: Sequence[Any]) -> tuple[bool, float | None]:
        """Returns whether another claim would find work, and if not, the seconds until one might.

        Of the deliveries that were `taken` from their turns, those that are not `kept` wait for their keys.
        """
        if not self._has_no_limits:
            self._spend(Counter(row.partition_id for row in kept))
        got = Counter([row.turn_id for row in taken])
        moving, maybe_empty, going_on = [], [], False
        for turn in self._turns:
            share, number = self.shares.get(turn.id, 0), got.get(turn.id, 0)
            wait = (not self._has_no_limits and self._wait_of(turn)) or (_WHILE_LOCKED if number < share else 0.0)
            if share and (number < share or turn.waiting <= number):
                maybe_empty.append(turn.id)
            elif not wait and not self._is_full(turn.partition_id):
                going_on = True
            if wait or share:
                moving.append((turn, number, wait))
        dropped = {each for (each,) in turns.drop_if_empty(self._connection, self._handler_id, maybe_empty)}
        moved = [
            turns.Turn(turn.id, turn.level, turn.partition_id, max(turn.waiting - number, 1), self.now + wait)
            for turn, number, wait in moving
            if turn.id not in dropped
        ]
        turns.send_to_back(self._connection, self._handler_id, self._scheme, moved)

        if going_on or self._has_unread or self._has_unsorted:
            return True, None
        times = [*self._openings, *(turn.due_at for turn in moved if turn.due_at > self.now)]
        return False, max(min(times) - self.now, _SHORTEST_WAIT) if times else None

    def _spend(self, kept: Counter[int]) -> None:
        for partition_id, number in kept.items():
            self._running[partition_id] += 1 if self._is_one_call else number
            if self._rate:
                self._windows[partition_id].spend(1 if self._flow.batch_size else number)
        if self._rate:
            windows.save(self._connection, {each: self._windows[each] for each in kept})

    def _is_full(self, partition_id: int) -> bool:
        return self._concurrency is not None and self._running[partition_id] >= self._concurrency

    def _wait_of(self, turn: Any) -> float:
        if (window := self._windows.get(turn.partition_id)) and window.room == 0:
            return window.opens_in
        if self._is_gathering(turn):
            return float(self._flow.batch_wait - turn.waited)
        return 0.0
