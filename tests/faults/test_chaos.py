"""Short chaos runs. `python -m chaos` makes the full one."""

import pytest

from chaos.faults import plan
from chaos.run import Options, run

slow = pytest.mark.slow


def test_a_seed_fixes_the_faults_and_every_kind_comes_before_any_comes_twice():
    faults = plan(100, 7, embedded=False)
    assert faults == plan(100, 7, embedded=False) != plan(100, 8, embedded=False)
    assert len({(fault.victim, fault.action) for fault in faults[1:22]}) == 21
    assert not {"redis", "postgres"} & {fault.victim for fault in plan(100, 7, embedded=True)}


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("embedded", "faults"), [(True, 15), (False, 22)], ids=["embedded", "production"])
def test_nothing_is_lost_or_doubled_under_one_fault_of_every_kind(request, tmp_path, embedded, faults):
    if not embedded:
        request.getfixturevalue("production")  # skips where the servers are not installed
    result = run(Options(deliveries=4000, faults=faults, embedded=embedded), tmp_path, print)
    assert result.passed, "\n".join(result.summary())
    assert result.figures["deliveries"] >= 4000
    assert all(
        result.figures[name] for name in ("orders rolled back", "runs finished", "runs undone", "ticks", "mails")
    )


@slow
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("production")
def test_the_audit_fails_when_the_fence_is_broken(tmp_path):
    result = run(Options(deliveries=2000, faults=1, break_fence=True), tmp_path, print)
    assert "no effect exists twice" in [check.claim for check in result.checks if check.breaches]
