"""Names, durations, priorities and retry policies."""

from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celerybus import BusError, Priority, RetryLater
from celerybus.cli import parameters
from celerybus.model.checking import count, flag
from celerybus.model.durations import seconds
from celerybus.model.names import checked_key, checked_name, checked_pattern, matches, references_in
from celerybus.model.options import Retry
from celerybus.model.priorities import checked_priority, level_of
from celerybus.model.rates import Rate
from celerybus.operations.words import span


def test_values_are_taken_as_an_environment_variable_gives_them():
    assert [seconds(each, "delay") for each in (" 90\n", "9e1", 90, Decimal(90), timedelta(minutes=1.5))] == [90] * 5
    assert [checked_priority(each) for each in ("high", " HIGH ", "50", Priority.HIGH)] == [50] * 4
    assert [flag(each, "jitter") for each in ("True", "1", "off", "0")] == [True, True, False, False]
    assert count(" 8 ", "size") == 8
    assert RetryLater("120").delay == 120


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "250ms": 0.25,
        "90s": 90,
        "15m": 900,
        "15 MIN": 900,
        "1h30m": 5400,
        "1 hour, 30 minutes": 5400,
        "1.1h": 3960,
        ".5d": 43_200,
        "7D\r\n": 604_800,
        " 7\xa0days": 604_800,
        "2w": 1_209_600,
    }.items(),
)
def test_a_duration_is_spelt_the_same_in_options_rates_and_commands(text, expected):
    assert seconds(text, "delay") == Retry().overridden({"time_limit": text}).time_limit == expected
    assert Rate.parse(f"3/{text}") == (3, pytest.approx(expected))
    assert parameters.length(text) == parameters.age(text) == parameters.time(f"{text} ago") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[(text, "could mean months") for text in ("6M", "6 M", "1.5M", "6Ms")],
        *[(text, "Count in days") for text in ("6mo", "6 months", "1y", "1y6m")],
        *[(text, "largest first") for text in ("1m15d", "1h1h")],
        *[(text, "such as 15m") for text in ("1h30", "1:30", "1,5h", "1,000s", "1h,5m", "-5m", "P6M", "'7d'", "d")],
    ],
)
def test_an_ambiguous_duration_is_refused_everywhere(text, cause):
    with pytest.raises(BusError, match=f"^delay must be.*{cause}"):
        seconds(text, "delay")
    for read in (parameters.length, parameters.age, parameters.time):
        with pytest.raises(ValueError, match=cause):
            read(text)


def test_a_rate_by_the_month_is_not_taken_for_one_by_the_minute():
    assert Rate.parse("1000/m") == Rate.parse("1000 / Minute") == (1000, 60)
    with pytest.raises(BusError, match="could mean months"):
        Rate.parse("1000/M")


def test_a_command_does_not_reach_back_by_a_bare_number():
    for read in (parameters.age, parameters.time):
        assert read("0") == 0
        for text in ("30", "2030", "1735689600", "1701011200"):
            with pytest.raises(ValueError, match="with its unit"):
                read(text)
    assert parameters.time("20300131") == datetime(2030, 1, 31).astimezone()


@given(st.integers(0, 10**9).map(lambda milliseconds: milliseconds / 1000))
def test_a_duration_that_a_command_prints_can_be_typed_back(length):
    assert span(seconds(span(length), "it")) == span(length)


@pytest.mark.parametrize("value", ["5x", "", "nan", "inf", -1, True, None, 10**400, timedelta.max, Decimal("sNaN")])
def test_what_is_no_duration_is_refused_by_name(value):
    with pytest.raises(BusError, match=r"^delay must be"):
        seconds(value, "delay")


@given(st.text(max_size=12) | st.from_regex(r"[0-9_.]{1,6} ?/ ?[0-9]{0,2}(s|min|x)", fullmatch=True))
def test_any_text_is_read_or_refused_with_a_bus_error(text):
    readers = [Rate.parse, checked_priority, checked_pattern]
    readers += [lambda value, read=read: read(value, "it") for read in (seconds, count, flag, checked_name)]
    for read in readers:
        try:
            value = read(text)
        except BusError:
            continue
        assert value is not None


def test_an_enum_member_stands_for_its_value_in_names_and_keys():
    placed = Enum("Names", {"PLACED": "order.placed"}, type=str).PLACED
    assert checked_name(placed, "event") == checked_pattern(placed) == checked_key(placed, "key") == "order.placed"
    assert references_in({"id": placed, "shop_id": 7, "userId": "7", "paid": "no", 1: 2}) in (
        ["7", "order.placed"],
        ["order.placed", "7"],
    )


@pytest.mark.parametrize(
    ("pattern", "wanted", "unwanted"),
    [
        ("order.*", ["order.placed", "order.line.added"], ["order", "orders.placed", "my.order.placed"]),
        ("*.placed", ["order.placed"], ["placed", "order.replaced"]),
        ("a.b", ["a.b"], ["axb", "a.b.c", "A.b"]),
        ("*", ["a", "a.b"], []),
    ],
)
def test_a_star_stands_for_whole_words(pattern, wanted, unwanted):
    assert [name for name in wanted + unwanted if matches(pattern, name)] == wanted


def test_a_priority_goes_to_the_first_level_at_or_above_it():
    queues = [level_of(priority).queue.removeprefix("events.") for priority in (10, 11, 100, 101, 501, 2_097_152)]
    assert queues == ["critical", "high", "default", "low", "lowest", "lowest"]


def test_the_default_retries_outlast_a_day_with_the_worst_jitter():
    steady = Retry(retry_jitter=False)
    delays = [steady.delay_after(failures) for failures in range(1, steady.max_retries + 1)]
    assert delays[:4] == [1, 2, 4, 8]
    assert max(delays) == 3600
    assert sum(delays) / 2 > 86_400
    assert steady.delay_after(steady.max_retries + 1) is None


@given(st.integers(1, 10**6))
def test_jitter_spreads_a_delay_over_its_upper_half(failures):
    longest = Retry(max_retries=None, retry_jitter=False).delay_after(failures)
    delays = {Retry(max_retries=None).delay_after(failures) for _ in range(5)}
    assert len(delays) > 1
    assert all(longest / 2 <= delay <= longest for delay in delays)
