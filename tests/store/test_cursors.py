"""A cursor skips dead index entries, and never hides work for long."""

from types import SimpleNamespace

import pytest

from celerybus.store import cursors
from celerybus.store.cursors import START, ScanCursor

FAR = (100, 1_000_000)


@pytest.fixture
def scan(monkeypatch):
    """Scans, and returns where it began and whether another scan is wanted."""
    clock, cursor = SimpleNamespace(now=1.0), ScanCursor()
    monkeypatch.setattr(cursors, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(last, *, full=False, expected=False, takes=0.001, after=0.0):
        clock.now += after
        began_at = cursor.begin()
        clock.now += takes
        return began_at, cursor.end(last, full=full, expected=expected, useful=0.0)

    return run


def test_a_backlog_is_followed_and_ends_with_a_scan_from_the_start(scan):
    assert scan((100, 10), full=True) == (START, True)
    assert scan((100, 20), full=True) == ((100, 10), True)
    assert scan((100, 25)) == ((100, 20), True)
    assert scan(None) == (START, False)


def test_a_long_backlog_is_scanned_from_the_start_now_and_then(scan):
    scan(FAR, full=True)
    assert scan(FAR, full=True, after=0.06) == (START, True)


def test_one_slow_scan_changes_nothing(scan):
    scan(FAR, takes=1)
    assert scan(FAR) == (START, False)


def test_where_scans_stay_slow_the_start_is_passed_over_for_two_seconds_at_most(scan):
    scan(FAR, takes=1)
    scan(FAR, takes=1)
    behind = (100, 995_000)
    assert scan(None) == (behind, False)
    assert scan(None, after=1.9) == (behind, False)
    assert scan(None, after=0.1) == (START, False)


def test_a_wake_up_that_finds_nothing_at_the_cursor_is_followed_by_a_scan_from_the_start(scan):
    scan(FAR, takes=1)
    scan(FAR, takes=1)
    assert scan(None, expected=True) == ((100, 995_000), True)
    assert scan(None) == (START, False)


def test_a_distant_server_is_not_taken_for_dead_entries(scan):
    scans = [scan(FAR, takes=0.03) for _ in range(6)]
    assert scans[2:] == [((100, 995_000), True), *[(START, False)] * 3]
