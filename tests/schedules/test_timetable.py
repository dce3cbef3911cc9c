from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from celerybus.model.errors import BusError
from celerybus.schedules.timetable import parse, timetable

NEW_YORK = ZoneInfo("America/New_York")


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def ticks_on(day, line):
    """The clock's readings and zone names at each tick of one day in New York."""
    table = timetable(line, None, NEW_YORK)
    start = datetime.fromisoformat(day).replace(tzinfo=NEW_YORK)
    tick, found = start - timedelta(seconds=1), []
    while (tick := table.after(tick)) < start + timedelta(days=1):
        found.append(f"{tick.astimezone(NEW_YORK):%H:%M %Z}")
    return found


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0 1 * * *", "2025-01-01 01:00"),
        ("  0\t1  * * *\n", "2025-01-01 01:00"),
        ("0 0 * * 7", "2025-01-05"),
        ("0 0 * * sun", "2025-01-05"),
        ("0 0 * * Sat-Sun", "2025-01-04"),
        ("0 0 1 mAr *", "2025-03-01"),
        ("0 0 13 * FRI", "2025-01-03"),
        ("0 0 2 * FRI", "2025-01-02"),
        ("0 0 */2 * MON", "2025-01-13"),
        ("0 0 1-31/2 * MON", "2025-01-03"),
        ("0 0 3 * */2", "2025-04-03"),
        ("0 0 30 2 MON", "2025-02-03"),
        ("0 0 29 2 *", "2028-02-29"),
        ("0 0 L * *", "2025-01-31"),
        ("@hourly", "2025-01-01 01:00"),
        (" @Daily ", "2025-01-02"),
        ("@midnight", "2025-01-02"),
        ("@weekly", "2025-01-05"),
        ("@monthly", "2025-02-01"),
        ("@yearly", "2026-01-01"),
        ("@annually", "2026-01-01"),
    ],
)
def test_cron_lines_mean_what_they_mean_to_cron(line, expected):
    tick = timetable(line, None).after(at("2025-01-01"))
    assert (tick, tick.tzinfo) == (at(expected), UTC)


def test_when_clocks_go_back_an_hourly_job_runs_25_times_and_a_daily_one_once():
    assert len(ticks_on("2025-11-02", "@hourly")) == 25
    assert ticks_on("2025-11-02", "30 1 * * *") == ["01:30 EDT"]


def test_when_clocks_go_forward_a_skipped_time_runs_once():
    assert len(ticks_on("2025-03-09", "0 * * * *")) == 23
    assert ticks_on("2025-03-09", "30 2 * * *") == ["03:00 EDT"]
    assert ticks_on("2025-03-09", "0,30 2,3 * * *") == ["03:00 EDT", "03:30 EDT"]


def test_intervals_are_counted_from_the_epoch():
    assert timetable(None, 7).latest(at("1970-01-02")) == at("1970-01-01 23:59:54")
    assert timetable(None, 0.1).after(at("2090-01-01 00:00:00.3")) == at("2090-01-01 00:00:00.4")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("0  1 * * *", None, "utc"), "0 1 * * * UTC"),
        (("@DAILY", None, NEW_YORK), "@daily America/New_York"),
        (("0 1 * * *", None, timezone(-timedelta(hours=3.5), "mine")), "0 1 * * * UTC-03:30"),
        ((None, 30), "every 30 s"),
        ((None, timedelta(days=30)), "every 2592000 s"),
        ((None, 0.00025), "every 0.00025 s"),
    ],
)
def test_a_timetable_is_read_back_from_its_text(arguments, text):
    assert str(timetable(*arguments)) == text
    assert parse(text) == timetable(*arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None, None), "neither"),
        (("@daily", 5), "both"),
        (("", None), "5 fields"),
        (("* * * * * *", None), "not 6"),
        ((30, None), "use every="),
        (("61 * * * *", None), "bad minute"),
        (("0 0 * * someday", None), "bad day-of-week"),
        (("@reboot", None), "@hourly"),
        (("0 0 30 2 *", None), "never fires"),
        (("0 0 */30 2 MON#5", None), "never fires"),
        (("* 2 * 3 SUN#2", None, NEW_YORK), "never fires"),
        (("@daily", None, "Europe/Pariss"), "Did you mean 'Europe/Paris'"),
        (("@daily", None, "Europe"), "no time zone"),
        (("@daily", None, ""), "no time zone"),
        ((None, 5, None), "timezone must be"),
        ((None, 0), "more than 0"),
        ((None, 1e-9), "microsecond"),
        ((None, "5M"), "could mean months"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(BusError, match=cause):
        timetable(*arguments)


def test_a_moment_without_a_zone_is_refused():
    with pytest.raises(BusError, match="needs a time zone"):
        timetable(None, 5).after(at("2025-01-01").replace(tzinfo=None))
