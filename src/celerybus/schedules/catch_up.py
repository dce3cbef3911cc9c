"""Which of a timetable's past ticks are still made, for jobs and schedules alike."""

from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from pydantic import Field

from celerybus.model.checking import Checked
from celerybus.schedules.timetable import Timetable

CatchUp = Literal["latest", "all", "none"]

MOST_AT_ONCE = 200

_ON_TIME = timedelta(seconds=60)


class CatchUpOption(Checked):
    catch_up: CatchUp = Field(default="latest", description="'latest', 'all' or 'none'")


class Due(NamedTuple):
    ticks: list[datetime]  # to be made, oldest first
    up_to: datetime  # every tick up to this time is among them, or is passed over


def due_ticks(timetable: Timetable, catch_up: CatchUp, after: datetime, now: datetime, most: int = MOST_AT_ONCE) -> Due:
    if catch_up == "all":
        ticks: list[datetime] = []
        while len(ticks) < most and (tick := timetable.after(after)) <= now:
            ticks.append(after := tick)
        return Due(ticks, after)
    latest = timetable.latest(now)
    if latest <= after:
        return Due([], after)
    return Due([] if catch_up == "none" and latest < now - _ON_TIME else [latest], latest)


def counted_from(catch_up: CatchUp, after: datetime, beat_up_since: datetime) -> datetime:
    """With "none", a tick is only for a beat that was up at the time."""
    return max(after, beat_up_since) if catch_up == "none" else after
