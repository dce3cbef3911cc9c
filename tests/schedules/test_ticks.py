"""What beats make of a timetable, with the database's clock moved by hand."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic import SecretStr

from celerybus import BusError, Priority
from celerybus.schedules.ticker import Ticker
from celerybus.store.sql import clock

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


def move_to(moment):
    """And a second on, because SQLite's clock drops what is less than a millisecond."""
    clock.offset = (moment - datetime.now(UTC)).total_seconds() + 1


def beat_from(inline, moment):
    inline.deploy()
    move_to(moment)
    ticker = Ticker(inline.bus.runtime.database, inline.bus.runtime.handlers, inline.bus.runtime.wake_up_sender)
    ticker.tick()
    return ticker


def hourly(inline, **options):
    hours = []
    inline.bus.job("@hourly", name="hourly", **options)(lambda ctx: hours.append(ctx.scheduled_for.hour))
    return hours


def tick_at(ticker, *hours):
    for hour in hours:
        move_to(NOON + (hour - 12) * HOUR)
        ticker.tick()


@pytest.mark.parametrize(
    ("midnight", "hours"), [(datetime(2030, 10, 26, 22, tzinfo=UTC), 25), (datetime(2030, 3, 30, 23, tzinfo=UTC), 23)]
)
def test_a_day_on_which_the_clocks_change_has_a_run_for_each_hour_and_one_daily_run(inline, midnight, hours):
    ran, daily = hourly(inline, timezone="Europe/Paris", catch_up="all"), []
    inline.bus.job("30 2 * * *", name="daily", timezone="Europe/Paris", catch_up="all")(lambda ctx: daily.append(1))
    ticker = beat_from(inline, midnight - HOUR / 2)
    for half_hours in range(hours * 2):
        move_to(midnight + half_hours * HOUR / 2)
        ticker.tick()
    inline.drain()
    assert (ran, daily) == ([(midnight.hour + hour) % 24 for hour in range(hours)], [1])


def test_beats_that_race_make_each_tick_once(inline):
    ran = hourly(inline, catch_up="all")
    tickers = [beat_from(inline, NOON) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for hour in range(1, 9):
            move_to(NOON + hour * HOUR)
            list(threads.map(Ticker.tick, tickers))
    inline.drain()
    assert ran == list(range(13, 21))


@pytest.mark.parametrize(("catch_up", "hours"), [("latest", [15, 16]), ("all", [13, 14, 15, 16]), ("none", [16])])
def test_catch_up_decides_what_becomes_of_ticks_that_no_beat_was_up_for(inline, catch_up, hours):
    ran = hourly(inline, catch_up=catch_up)
    beat_from(inline, NOON)
    ticker = beat_from(inline, NOON + 3.001 * HOUR)
    inline.drain()
    assert ticker.tick() > 0
    tick_at(ticker, 16)
    inline.drain()
    assert ran == hours


def test_a_beat_that_starts_just_after_a_tick_leaves_it_to_one_that_was_up(inline):
    ran = hourly(inline, catch_up="none")
    older = beat_from(inline, NOON)
    beat_from(inline, NOON + 1.001 * HOUR)
    older.tick()
    inline.drain()
    assert ran == [13]


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"catch_up": "none"}])
def test_ticks_do_not_pile_up_while_no_worker_runs(inline, options):
    ran = hourly(inline, **options)
    tick_at(beat_from(inline, NOON), 13, 14, 15)
    inline.drain()
    assert (ran, [tick.status for tick in inline.ticks()]) == ([15], ["skipped", "skipped", "succeeded"])


@pytest.mark.parametrize(
    ("options", "hours"),
    [({}, [13, 13, 14]), ({"overlap": True}, [13, 14, 13]), ({"catch_up": "none"}, [13, 13])],
)
def test_a_tick_waits_for_the_one_before_it_unless_they_may_overlap(inline, options, hours):
    ran = []

    @inline.bus.job("@hourly", retry_backoff=7200, retry_backoff_max=7200, retry_jitter=False, **options)
    def flaky(ctx):
        ran.append(ctx.scheduled_for.hour)
        assert len(ran) > 1

    ticker = beat_from(inline, NOON)
    for hour in (13, 14):
        tick_at(ticker, hour)
        inline.drain(waiting=False)
    inline.drain()
    assert ran == hours


@pytest.mark.parametrize(("catch_up", "hours"), [("all", [13, 14]), ("latest", [15, 16])])
def test_max_runs_holds_across_restarts(inline, catch_up, hours):
    ran = hourly(inline, max_runs=2, catch_up=catch_up)
    beat_from(inline, NOON)
    for hour in (3, 4, 5):
        inline.bus.migrate()
        beat_from(inline, NOON + hour * HOUR)
        inline.drain()
    assert ran == hours


def test_a_failed_tick_stops_no_later_one_whose_summary_is_stored_and_logged(inline, caplog):
    caplog.set_level(logging.INFO, "celerybus")

    @inline.bus.job(every=HOUR, max_retries=1, priority=Priority.LOW)
    def report(ctx):
        assert ctx.scheduled_for.hour == 14
        return {"paid": Decimal("1.10"), "token": SecretStr("hunter2")}

    ticker = beat_from(inline, NOON)
    for hour in (13, 14):
        tick_at(ticker, hour)
        inline.drain()
    summary = '{"paid":"1.10","token":"**********"}'
    assert [(tick.status, tick.priority, tick.summary) for tick in inline.ticks()] == [
        ("failed", 500, None),
        ("succeeded", 500, summary),
    ]
    assert (inline.site.outcomes(), summary in caplog.text) == (["retrying", "failed", "done"], True)


@pytest.mark.parametrize(
    "option", [{"catch_up": "last"}, {"overlap": "sometimes"}, {"max_runs": 0}, {"concurrency": 2}]
)
def test_a_bad_option_is_refused_by_name(embedded, option):
    with pytest.raises(BusError, match=next(iter(option))):
        embedded.deploy(lambda bus: bus.job("@daily", name="job", **option)(print))
