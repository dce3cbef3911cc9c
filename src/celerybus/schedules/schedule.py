"""A schedule on its way into the database, or out of it."""

from collections.abc import Mapping
from datetime import tzinfo
from typing import Any, TypedDict

from sqlalchemy import Connection

from celerybus.events.emit import stored_metadata
from celerybus.model.checking import refuse_unknown
from celerybus.model.durations import Duration
from celerybus.model.errors import BusError
from celerybus.model.events import SCHEDULE, SCHEDULED_FOR, Catalog
from celerybus.model.names import checked_key
from celerybus.model.priorities import checked_priority
from celerybus.schedules.catch_up import CatchUp, CatchUpOption
from celerybus.schedules.timetable import timetable
from celerybus.store import schedules
from celerybus.store.schedules import NewSchedule
from celerybus.transactions.base import Write


class ScheduleOptions(TypedDict, total=False):
    cron: str | None
    every: Duration | None
    timezone: str | tzinfo
    catch_up: CatchUp
    priority: int | None
    metadata: Mapping[str, Any] | None


def checked_schedule_name(name: object) -> str:
    return checked_key(name, "A schedule's name")


class _Change:
    def __init__(self, name: object) -> None:
        self.name = checked_schedule_name(name)

    def refuse_to_overtake(self, waiting: Write[object]) -> None:
        if isinstance(waiting, Schedule) and waiting.name == self.name:
            raise BusError(
                f"An earlier call stores the schedule {self.name!r:.80} only at the commit, and would undo this one. "
                "Make that call `await ctx.aschedule(...)`."
            )


class Schedule(_Change):
    def __init__(self, catalog: Catalog, name: object, event: object, data: object, options: Mapping[str, Any]) -> None:
        super().__init__(name)
        refuse_unknown(options, ScheduleOptions.__annotations__, "an option of schedule")
        if isinstance(data, str):
            raise BusError(f"The event's data cannot be the text {data!r:.80}. A cron line is given as cron=.")
        self._timetable = timetable(
            options.get("cron"), options.get("every"), options.get("timezone", "UTC"), of="schedule"
        )
        if options.get("every") is not None and str(options.get("timezone", "UTC")).upper() != "UTC":
            raise BusError("every= counts in UTC, and takes no timezone=. For a local time of day, use cron=.")
        packed, priority = catalog.pack(event, data), options.get("priority")
        self._new = NewSchedule(
            self.name,
            str(self._timetable),
            CatchUpOption.read(options).catch_up,
            packed.name,
            packed.text,
            packed.unset,
            _metadata(options.get("metadata")),
            int(packed.priority if priority is None else checked_priority(priority)),
            priority is not None,
        )

    def answer_without_database(self) -> None:
        return None

    def to(self, connection: Connection) -> tuple[None, None]:
        now = schedules.current_time(connection)
        schedules.put(connection, self._new, now, self._timetable.latest(now), self._timetable.after(now))
        return None, None


class Unschedule(_Change):
    def answer_without_database(self) -> bool:
        raise BusError("In an async handler, an unschedule must be `await ctx.aunschedule(...)`.")

    def to(self, connection: Connection) -> tuple[bool, None]:
        return schedules.remove(connection, self.name), None


def _metadata(given: Any) -> str | None:
    if given is None:
        return None
    stored = stored_metadata(given, "metadata")
    if SCHEDULE in given or SCHEDULED_FOR in given:
        raise BusError(f"A schedule's metadata cannot have {SCHEDULE!r} or {SCHEDULED_FOR!r}, which each tick sets.")
    return stored
