"""How long a process waits until it looks for stray claims again."""

import pytest

from celerybus.engine.background import ScanPace


@pytest.mark.parametrize(
    ("took", "pauses"),
    [
        ([0.001, 0.25, 0.001], [4, 4, 4]),
        ([10], [4]),
        ([0.1, 0.1, 0.001], [4, 20, 4]),
        ([5, 5], [4, 60]),
    ],
)
def test_only_scans_that_stay_slow_put_the_next_one_off(took, pauses):
    pace = ScanPace()
    assert [pace.pause_after(each) for each in took] == pauses
