from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celerybus.dashboard import charts, wording
from celerybus.dashboard.activity import WINDOWS, drawn
from celerybus.operations.values import Sum

NOW = datetime(2026, 3, 1, 12, 25, tzinfo=UTC)


@given(st.floats(1e-9, 1e12))
def test_an_axis_holds_its_largest_value_in_its_upper_half(value):
    assert value <= charts.ceiling(value) <= value * 2.001


def test_sums_fall_into_slots_that_begin_at_round_times():
    def at(minutes_ago, outcome, attempts):
        return Sum(outcome, attempts, 0.0, attempts * 2.0, NOW - timedelta(minutes=minutes_ago), "low")

    sums = [at(0, "done", 3), at(5, "done", 4), at(6, "failed", 1), at(359, "done", 100)]
    activity = drawn(sums, WINDOWS["6h"], NOW)
    assert activity.throughput.tips[-2:] == ["12:10 UTC", "12:20 UTC\ndone: 7"]
    assert activity.failures.tips[-2] == "12:10 UTC\nfailed: 1"
    assert activity.waits.tips[-1] == "12:20 UTC\nlow: 2 s"
    assert (activity.total.finished, activity.total.failed) == (7, 1)


def test_a_line_breaks_where_nothing_was_measured():
    assert charts.lines({"low": [1, 2, None, 0]}, "abcd", str).paths == {
        "low": "M75.0 50.0L225.0 0.0h0.1M525.0 100.0h0.1"
    }


@pytest.mark.parametrize(("seconds", "words"), [(0, "0 ms"), (0.0042, "4.2 ms"), (12.3, "12 s"), (5400, "1.5 h")])
def test_durations_read_easily(seconds, words):
    assert wording.span(seconds) == words


def test_a_count_just_under_a_million_is_rounded_to_one():
    assert [wording.compact(count) for count in (999, 1_234, 999_499, 999_600)] == ["999", "1.23k", "999k", "1M"]
