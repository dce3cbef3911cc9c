"""Names, durations, priorities and retry policies."""

from datetime import timedelta
from decimal import Decimal
from enum import Enum

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celerybus import BusError, Priority, RetryLater
from celerybus.durations import seconds
from celerybus.names import checked_key, checked_name, checked_pattern, matches, references_in
from celerybus.options import Rate, Retry, count, flag
from celerybus.priorities import checked_priority, level_of


def test_values_are_taken_as_an_environment_variable_gives_them():
    assert [seconds(each, "delay") for each in (" 90\n", "9e1", 90, Decimal(90), timedelta(minutes=1.5))] == [90] * 5
    assert [checked_priority(each) for each in ("high", " HIGH ", "50", Priority.HIGH)] == [50] * 4
    assert [flag(each, "jitter") for each in ("True", "1", "off", "0")] == [True, True, False, False]
    assert count(" 8 ", "size") == 8
    assert RetryLater("120").delay == 120


@pytest.mark.parametrize("value", ["5m", "", "nan", "inf", -1, True, None, 10**400, timedelta.max, Decimal("sNaN")])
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
