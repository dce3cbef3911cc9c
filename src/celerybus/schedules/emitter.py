"""In a beat: emits the events of the schedules that are due.

A schedule moves on in the transaction that emits its event, and under its row's lock. So each tick is emitted once,
however many beats are up and whenever they are killed.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from sqlalchemy import Connection, exc

from celerybus.engine.background import log
from celerybus.engine.wake_up_sender import NEW_EVENTS, WakeUpSender
from celerybus.model.errors import BusError
from celerybus.model.names import storable
from celerybus.model.priorities import level_of
from celerybus.schedules import tick_events
from celerybus.schedules.catch_up import MOST_AT_ONCE, CatchUpOption, counted_from, due_ticks
from celerybus.schedules.timetable import Timetable, parse
from celerybus.store import schedules
from celerybus.store.database import Database
from celerybus.store.events import NewEvent
from celerybus.store.schedules import Move
from celerybus.store.wake_ups import Lane

_LOOK_EVERY = 0.25  # so soon is a new or changed schedule noticed
_RETRY_AFTER = 60.0
_BATCH_EVENTS = 500
_BATCH_BYTES = 8 * 2**20
_BATCH_SECONDS = 0.5  # the database ends a transaction that says nothing for long
_LONGEST_ERROR = 500


class ScheduleEmitter:
    def __init__(self, database: Database, wake_up_sender: WakeUpSender) -> None:
        self._database, self._wake_up_sender = database, wake_up_sender
        self._began: datetime | None = None

    def tick(self) -> float:
        """Emit a batch of what is due, and return the seconds until it should be called again."""
        with self._database.transaction(writes=False) as connection:
            now, due_at = schedules.first_due(connection)
        self._began = self._began or now
        if due_at is None:
            return _LOOK_EVERY
        if due_at > now:
            return min((due_at - now).total_seconds(), _LOOK_EVERY)

        with self._database.transaction() as connection:
            batch = _Batch(connection, now, self._began)
            found_any = batch.emit()
        if batch.events:
            log.info("Emitted the events of %d ticks of schedules.", len(batch.events))
            self._wake_up_sender.now({Lane(NEW_EVENTS, level_of(event.priority)) for event in batch.events})
        return 0.0 if found_any else _LOOK_EVERY  # or else another transaction has all that is due


class _Remembering(Timetable):
    """Schedules that are due together mostly share their timetables, and a search of a cron line is slow."""

    def __init__(self, timetable: Timetable) -> None:
        self._after, self._latest = cache(timetable.after), cache(timetable.latest)

    def after(self, moment: datetime) -> datetime:
        return self._after(moment)

    def latest(self, moment: datetime) -> datetime:
        return self._latest(moment)


def _timetable_or_error(text: str) -> Timetable | str:
    """An error is returned so that it is remembered too: suggesting another time zone is slow."""
    try:
        return _Remembering(parse(text))
    except BusError as error:
        return str(error)


class _Batch:
    def __init__(self, connection: Connection, now: datetime, began: datetime) -> None:
        self._connection, self._now, self._began = connection, now, began
        self._timetable = cache(_timetable_or_error)
        self.events: list[NewEvent] = []

    def emit(self) -> bool:
        """Returns whether it found a schedule to deal with."""
        moves: list[Move] = []
        failing: defaultdict[str, list[int]] = defaultdict(list)
        due = self._lock_due()
        room, deadline = _BATCH_BYTES, time.monotonic() + _BATCH_SECONDS
        for schedule, size in due:
            try:
                events, move = self._ticks_of(schedule, most=min(MOST_AT_ONCE, room // max(size, 1) + 1))
            except exc.SQLAlchemyError:
                raise
            except Exception as error:  # such as a time zone that this machine lacks; the others must go on
                failing[_reported(schedule, error)].append(schedule.seq)
            else:
                self.events += events
                moves.append(move)
                room -= size * len(events)
            if room <= 0 or len(self.events) >= _BATCH_EVENTS or time.monotonic() > deadline:
                break
        if moves:
            tick_events.insert(self._connection, self.events)
            schedules.move(self._connection, moves)
        for why, seqs in failing.items():
            schedules.put_off(self._connection, seqs, why, _RETRY_AFTER)
        return bool(moves or failing)

    def _lock_due(self) -> Iterator[tuple[Any, int]]:
        """Each schedule with the bytes of its event. Only as many are read as fit in a batch."""
        sizes, total = {}, 0
        for seq, size in schedules.lock_due(self._connection, self._now, _BATCH_EVENTS).items():
            if total < _BATCH_BYTES:
                sizes[seq] = size
            total += size
        rows = schedules.load(self._connection, sizes) if sizes else {}
        return ((rows[seq], size) for seq, size in sizes.items())

    def _ticks_of(self, schedule: Any, most: int) -> tuple[list[NewEvent], Move]:
        timetable, after = self._timetable(schedule.timetable), schedule.ticks_after
        if isinstance(timetable, str):
            raise BusError(timetable)
        catch_up = CatchUpOption.read({"catch_up": schedule.catch_up}).catch_up
        if schedule.next_tick < self._began:
            after = counted_from(catch_up, after, self._beats_up_since)
        ticks, up_to = due_ticks(timetable, catch_up, after, self._now, most)
        next_tick = timetable.after(up_to)
        due_at = max(next_tick, self._now)  # one that is still behind goes to the back of the line
        move = Move(schedule.seq, up_to, next_tick, due_at, ticks[-1] if ticks else schedule.last_tick)
        return tick_events.events_of(schedule, ticks), move

    @cached_property
    def _beats_up_since(self) -> datetime:
        """A beat that has just started must not pass over a tick that an older one was about to emit."""
        return min(self._began, schedules.beats_up_since(self._connection) or self._began)


def _reported(schedule: Any, error: Exception) -> str:
    why = storable(str(error)[:_LONGEST_ERROR]) or type(error).__name__
    if why != schedule.error:
        log.error("The schedule %r cannot tick, and will be tried each minute: %s", schedule.name, why)
    return why
