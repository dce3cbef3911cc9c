"""When the ticks of a job or a schedule fall: by a cron line in a time zone, or at a fixed interval."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from datetime import timezone as FixedOffset
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError, did_you_mean

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SECOND = timedelta(seconds=1)
HORIZON = timedelta(days=50 * 366)  # the rarest dates, such as a Monday 29 February, come every 40 years
NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class Timetable(ABC):
    """Takes aware moments and returns ticks in UTC. `parse(str(timetable))` gives an equal one."""

    @abstractmethod
    def after(self, moment: datetime) -> datetime:
        """The first tick strictly after the moment."""

    @abstractmethod
    def latest(self, moment: datetime) -> datetime:
        """The last tick at or before the moment."""


@dataclass(frozen=True)
class Interval(Timetable):
    """Counted from the Unix epoch in whole microseconds, so that every beat finds the same ticks."""

    length: timedelta

    def after(self, moment: datetime) -> datetime:
        return self.latest(moment) + self.length

    def latest(self, moment: datetime) -> datetime:
        return EPOCH + (_in_utc(moment) - EPOCH) // self.length * self.length

    def __str__(self) -> str:
        number = f"{self.length // SECOND}.{self.length.microseconds:06}".rstrip("0").rstrip(".")
        return f"every {number} s"


@dataclass(frozen=True)
class Cron(Timetable):
    """cronsim finds the clock readings that match, and `_ticks` says when the zone's clock shows them.

    Given the zone itself, cronsim's forward and backward searches disagree around a clock change.
    """

    line: str
    zone: tzinfo

    def after(self, moment: datetime) -> datetime:
        moment = _in_utc(moment)
        found: list[datetime] = []
        for ticks in self._search(moment + min(self._offsets(moment)), reverse=False):
            found += [tick for tick in ticks if tick > moment]
            if ticks[0] > moment:
                break
        return min(found)

    def latest(self, moment: datetime) -> datetime:
        moment = _in_utc(moment)
        found: list[datetime] = []
        for ticks in self._search(moment + max(self._offsets(moment)) + SECOND, reverse=True):
            found += [tick for tick in ticks if tick <= moment]
            if ticks[-1] <= moment:
                break
        return max(found)

    def __str__(self) -> str:
        return f"{self.line} {self.zone}"

    def _offsets(self, moment: datetime) -> list[timedelta]:
        """They differ inside a repeated hour, where a search must cover both passes."""
        local = moment.astimezone(self.zone)
        return [local.replace(fold=fold).utcoffset() or timedelta() for fold in (0, 1)]

    def _search(self, start: datetime, *, reverse: bool) -> Iterator[list[datetime]]:
        start = start.replace(tzinfo=None, microsecond=0)
        # cronsim reads SUN as 0 even where it ends a range, as in SAT-SUN.
        line = re.sub(r"(?i)(?<!SUN)-SUN", "-7", NICKNAMES.get(self.line, self.line))
        minute, hour, *_ = line.split()
        at_set_times = not minute.startswith("*") and not hour.startswith("*")
        for reading in CronSim(line, start, reverse=reverse):
            if abs(reading - start) > HORIZON:
                break
            if ticks := self._ticks(reading, at_set_times):
                yield ticks
        raise BusError(f"The cron line {self.line!r} never fires in {self.zone}.")

    def _ticks(self, reading: datetime, at_set_times: bool) -> list[datetime]:
        """As in Debian's cron: a set time fires once whatever the clock does, a wildcard follows it."""
        first, second = (reading.replace(tzinfo=self.zone, fold=fold).astimezone(UTC) for fold in (0, 1))
        if first > second:  # the clock skips this reading
            return self._ticks(reading + timedelta(minutes=1), True) if at_set_times else []
        return [first] if at_set_times else [first, second]


def timetable(
    cron: str | None, every: Duration | None, timezone: str | tzinfo = "UTC", *, of: str = "job"
) -> Timetable:
    if (cron is None) == (every is None):
        given = "neither" if cron is None else "both"
        raise BusError(f"A {of} needs either a cron line or every=, and was given {given}.")
    zone = _zone(timezone)
    if cron is not None:
        return _cron(cron, zone)
    length = timedelta(seconds=seconds(every, "every", positive=True))
    if not length:
        raise BusError(f"every must be at least a microsecond, not {every!r} seconds.")
    return Interval(length)


def parse(text: str) -> Timetable:
    """The timetable that `str` wrote as this text."""
    if interval := re.fullmatch(r"every (\d+(?:\.\d+)?) s", text):
        return timetable(None, float(interval[1]))
    line, _, zone = text.rpartition(" ")
    return timetable(line, None, zone)


def _cron(line: object, zone: tzinfo) -> Cron:
    if not isinstance(line, str):
        raise BusError(f"A cron line is text such as '0 1 * * *', not {line!r}. For an interval use every=.")
    fields = line.split()
    line = " ".join(fields)
    if line.startswith("@"):
        line = line.lower()
        if line not in NICKNAMES:
            raise BusError(f"The cron line {line!r} is none of {', '.join(NICKNAMES)}.")
    elif len(fields) != 5:
        raise BusError(
            f"The cron line {line!r} needs 5 fields (minute, hour, day-of-month, month, day-of-week), "
            f"not {len(fields)}. For seconds use every=, and for a time zone timezone=."
        )
    cron = Cron(line, zone)
    try:
        cron.after(datetime.now(UTC))
    except (CronSimError, ValueError, TypeError) as error:
        raise BusError(f"The cron line {line!r} is wrong or never fires: {str(error).lower()}.") from None
    return cron


def _zone(zone: object) -> tzinfo:
    """Only a zone that can be found again from its name will do, because the name is what is stored."""
    if isinstance(zone, FixedOffset):
        zone = FixedOffset(zone.utcoffset(None))  # without any name of the user's own
    elif not isinstance(zone, str | tzinfo):
        raise BusError(f"timezone must be a name such as 'Europe/Paris', or a ZoneInfo, not {zone!r}.")
    name = str(zone).strip()
    if name.upper() == "UTC":
        return UTC
    if offset := re.fullmatch(r"UTC([+-])([01]\d|2[0-3]):([0-5]\d)", name):
        sign, hours, minutes = offset.groups()
        return FixedOffset(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = did_you_mean(name, available_timezones()) or " Use a name such as 'Europe/Paris'."
        raise BusError(f"There is no time zone {name!r}.{hint}") from None


def _in_utc(moment: datetime) -> datetime:
    if moment.utcoffset() is None:
        raise BusError(f"The moment {moment} needs a time zone.")
    return moment.astimezone(UTC)
