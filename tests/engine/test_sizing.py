"""How many deliveries a claim asks for."""

from hypothesis import given
from hypothesis import strategies as st

from celerybus.engine.executor.sizing import LARGEST_SLICE, ClaimSizer
from celerybus.model.flow import Flow
from celerybus.model.rates import Rate


def sizes(sizer, *seconds_each):
    found = []
    for each in seconds_each:
        sizer.note_times(sizer.size(), sizer.size() * each)
        found.append(sizer.size())
    return found


def test_a_slice_begins_with_one_grows_by_degrees_and_shrinks_at_once():
    sizer = ClaimSizer(Flow())
    assert sizer.size() == 1
    assert sizes(sizer, 1e-6, 1e-6, 0.01, 5) == [100, LARGEST_SLICE, 4, 1]


def test_large_payloads_keep_claims_small_until_they_have_passed():
    sizer = ClaimSizer(Flow())
    sizer.note_bytes(claimed=2000, fitting=30)
    assert sizer.size(2000) == 60
    sizer.note_bytes(claimed=60, fitting=60)
    assert sizer.size(2000) == 120


def test_a_claim_takes_a_tenth_of_a_seconds_rate_but_a_batch_is_one_call():
    assert ClaimSizer(Flow(rate=Rate(100, 1))).size(500) == 10
    assert ClaimSizer(Flow(rate=Rate(100, 1), batch_size=500)).size() == 500


@given(st.lists(st.floats(0, 1000), max_size=20))
def test_a_size_is_always_within_its_bounds(times):
    assert all(1 <= size <= LARGEST_SLICE for size in sizes(ClaimSizer(Flow()), *times))
