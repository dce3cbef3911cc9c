"""The small parts by which threads and processes tell each other things."""

import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from celerybus import Priority
from celerybus.engine import troubles
from celerybus.engine.background import BackgroundLoop
from celerybus.engine.executor.quarantine import Quarantine, first_group
from celerybus.engine.preemption import PreemptionFlags
from harness import wait_until


def test_an_announcement_overtakes_only_the_less_urgent_levels_and_a_stop_all_for_good():
    flags = PreemptionFlags()
    flags.flag_urgent(Priority.HIGH)
    assert [at > 0 for at in flags.overtaken_at[:5]] == [False, False, True, True, True]
    flags.stop()
    flags.flag_urgent(Priority.CRITICAL)
    assert flags.stopping
    assert set(flags.overtaken_at[:5]) == {float("inf")}


def test_a_background_loop_runs_when_poked_and_reports_its_trouble_while_it_lasts(caplog):
    broken, steps = threading.Event(), []

    def step():
        steps.append(broken.is_set())
        if broken.is_set():
            raise OSError("the disk is full\nand more")

    def reported():
        return [each["error"] for each in json.loads(troubles.dump() or "[]") if each["what"] == "tidier"]

    loop = BackgroundLoop("tidier", step).start()
    wait_until(lambda: steps)
    broken.set()
    loop.poke()
    wait_until(lambda: steps.count(True) >= 2)
    assert reported() == ["the disk is full"]
    broken.clear()
    wait_until(lambda: not reported())
    loop.stop()
    assert caplog.text.count("The tidier will keep trying") == 1


@pytest.mark.parametrize(("has_process_to_spare", "still_alone"), [(True, True), (False, False)])
def test_a_quarantine_takes_one_delivery_and_never_stalls_a_whole_worker(
    monkeypatch, has_process_to_spare, still_alone
):
    quarantine = Quarantine(has_process_to_spare=has_process_to_spare)
    assert (quarantine.enter(), quarantine.enter(), quarantine.holds_others_off) == (True, False, True)
    with monkeypatch.context() as later:
        later.setattr("time.monotonic", lambda: 1e12)
        assert quarantine.holds_others_off is still_alone
    quarantine.leave()
    assert (quarantine.holds_others_off, quarantine.enter()) == (False, True)


def test_a_group_of_suspects_shrinks_with_each_death_and_one_that_was_charged_is_alone():
    def rows(strikes, crashes=0, number=200):
        return [SimpleNamespace(strikes=strikes, crashes=crashes, key=None)] * number

    def sizes(side_by_side):
        return [len(first_group(rows(strikes), side_by_side=side_by_side)) for strikes in (0, 1, 2, 3, 4, 5, 50)]

    assert sizes(side_by_side=False) == [200, 64, 8, 1, 1, 1, 1]
    assert sizes(side_by_side=True) == [200, 200, 200, 64, 8, 1, 1]
    assert len(first_group(rows(1, crashes=1), side_by_side=True)) == 1
    for first, second in [(rows(1, number=3), rows(0)), (rows(0, number=3), rows(1)), (rows(1, number=3), rows(1, 1))]:
        assert first_group(first + second, side_by_side=False) == first


def test_a_group_gathers_its_like_from_the_whole_claim_but_keeps_each_key_in_order():
    claimed = [(2, None), (0, None), (2, None), (1, "a"), (2, "a"), (2, "b")]
    rows = [SimpleNamespace(at=at, strikes=strikes, crashes=0, key=key) for at, (strikes, key) in enumerate(claimed)]
    assert [row.at for row in first_group(rows, side_by_side=False)] == [0, 2, 5]


def test_windows_is_refused_by_name_at_the_import():
    code = "import sys; sys.platform = 'win32'; import celerybus"
    assert "On Windows, use WSL" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
