from bisect import bisect_right
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celerybus.model.errors import BusError
from celerybus.schedules.timetable import EPOCH, parse, timetable

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
MINUTE = timedelta(minutes=1)
CLOCK_CHANGES = [
    ("America/New_York", "2025-03-09 07:00Z"),
    ("America/New_York", "2025-11-02 06:00Z"),
    ("Europe/Dublin", "2025-10-26 01:00Z"),
    ("America/Havana", "2025-03-09 05:00Z"),  # at midnight
    ("America/Santiago", "2025-04-06 03:00Z"),  # back into the day before
    ("Australia/Lord_Howe", "2025-04-05 15:00Z"),  # by half an hour
    ("Australia/Lord_Howe", "2025-10-04 15:30Z"),
    ("Pacific/Apia", "2011-12-30 10:00Z"),  # a whole day was skipped
]
MINUTES = {"*": range(60), "*/20": [0, 20, 40], "0": [0], "30": [30], "15,45": [15, 45]}
HOURS = {"*": range(24), "*/2": range(0, 24, 2), "0": [0], "1": [1], "2": [2], "1-3": [1, 2, 3], "23": [23]}


def watch_the_clock(minute, hour, zone, start, count):
    """The ticks that a daemon finds by waking every minute."""
    shown = start.astimezone(zone).replace(tzinfo=None)
    for moment in (start + n * MINUTE for n in range(1, count)):
        reading = moment.astimezone(zone).replace(tzinfo=None)
        never_shown = [shown + n * MINUTE for n in range(1, (reading - shown) // MINUTE + 1)]
        shown = max(shown, reading)
        due = [reading] if "*" in minute + hour else never_shown
        if any(each.minute in MINUTES[minute] and each.hour in HOURS[hour] for each in due):
            yield moment


@pytest.mark.slow
@seeded
@given(st.sampled_from(CLOCK_CHANGES), st.sampled_from(list(MINUTES)), st.sampled_from(list(HOURS)))
def test_ticks_around_a_clock_change_are_those_of_a_daemon_that_watches_the_clock(change, minute, hour):
    zone, changed_at = ZoneInfo(change[0]), datetime.fromisoformat(change[1])
    ticks = list(watch_the_clock(minute, hour, zone, changed_at - timedelta(hours=52), 104 * 60))
    table = timetable(f"{minute} {hour} * * *", None, zone)
    for quarter in range(-8, 9):
        for microseconds in (-1, 0, 1):
            moment = changed_at + timedelta(minutes=15 * quarter, microseconds=microseconds)
            place = bisect_right(ticks, moment)
            assert table.latest(moment.astimezone(zone)) == ticks[place - 1]
            assert table.after(moment.astimezone(zone)) == ticks[place]


@seeded
@given(
    st.timedeltas(timedelta(microseconds=1), timedelta(days=36_500)),
    st.integers(0, 2**52).map(lambda count: EPOCH + timedelta(microseconds=count)),
)
def test_an_interval_brackets_any_moment_exactly(length, moment):
    table = parse(str(timetable(None, length)))
    assert table.latest(moment) <= moment < table.after(moment) == table.latest(moment) + length
    assert not (table.latest(moment) - EPOCH) % length


PIECES = ["*"] * 12 + ["1", "7", "31", "*/7", "1-5", "2,L", "L", "5L", "mon#5", "1#2/2", "feb", "-", "/", "²"]


@seeded
@given(st.lists(st.sampled_from(PIECES), min_size=5, max_size=5).map(" ".join))
def test_any_line_is_either_refused_or_has_ticks_on_both_sides(line):
    try:
        table = timetable(line, None, "Europe/Paris")
    except BusError:
        return
    moment = datetime(2025, 6, 1, tzinfo=UTC)
    assert table.latest(moment) <= moment < table.after(moment) == table.after(table.latest(moment))
    assert parse(str(table)) == table
