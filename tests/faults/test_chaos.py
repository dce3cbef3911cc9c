"""Short chaos runs, and the rules by which they are planned and judged. `python -m chaos` makes the full one."""

import pytest

from chaos import books, host
from chaos.calls import Calls
from chaos.options import Options
from chaos.plan import plan
from chaos.restarts import Restart
from chaos.run import run
from chaos.strikes import Strike, Strikes
from chaos.traces import Call

slow = pytest.mark.slow
SERVERS = {"redis", "postgres"}


def victims(faults):
    return {fault.victim for fault in faults}


def test_a_seed_fixes_the_faults_and_a_short_run_has_one_of_every_kind():
    assert plan(Options(seed=7)) == plan(Options(seed=7)) != plan(Options(seed=8))
    assert len({(fault.victim, fault.action) for fault in plan(Options(faults=24))[1:]}) == 23
    assert not SERVERS & victims(plan(Options(embedded=True)) + plan(Options(spare_servers=True)))


def test_a_full_run_has_many_kills_before_any_server_is_struck():
    calm = plan(Options())[:40]
    assert not SERVERS & victims(calm)
    assert sum(fault.action == "kill" and fault.victim in ("worker", "parent", "child") for fault in calm) >= 15


@pytest.mark.parametrize(
    ("strike", "excuses"),
    [
        (Strike("child", "kill", 101, 101, frozenset([11])), True),
        (Strike("worker", "freeze", 101, 112, frozenset([1])), True),
        (Strike("postgres", "restart", 101, 102), True),
        (Strike("postgres", "restart", 50, 52), False),
        (Strike("child", "kill", 101, 101, frozenset([99])), False),
        (Strike("child", "stall", 101, 111, frozenset([11])), False),
        (Strike("redis", "kill", 101, 102), False),
    ],
)
def test_a_fault_excuses_one_more_call_and_only_where_it_could_have_struck(strike, excuses):
    calls = [Call("sync", 1, "evt_1", "key", at, 11, 1, 0) for at in (100, 110, 120)]
    strikes = Strikes([strike], calls, Options())
    assert bool(list(Calls(calls[:2], strikes, Options()).too_many())) is not excuses
    assert list(Calls(calls, strikes, Options()).too_many())


def test_a_closed_connection_counts_as_the_hosts_timeout_only_if_the_attempt_took_that_long():
    closed = "consuming input failed: server closed the connection unexpectedly"
    assert [host.is_timeout(closed, took) for took in (0.5, 10.5)] == [False, True]
    assert not host.is_timeout("connection refused", 10.5)


@pytest.mark.parametrize(("made", "killed", "must_fail"), [(5, 5, True), (5, 4, False), (4, 4, False), (6, 5, False)])
def test_a_slow_delivery_may_fail_only_if_five_calls_were_each_killed(made, killed, must_fail):
    calls = [Call("idles_in_a_transaction", 1, "evt_1", "key", 100 + 20 * n, 11 + n, 1, 0) for n in range(made)]
    kills = [Strike("child", "kill", call.at + 2, call.at + 2, frozenset([call.pid])) for call in calls[:killed]]
    assert bool(Calls(calls, Strikes(kills, calls, Options()), Options()).killed_too_often()) is must_fail


@pytest.mark.parametrize(("hung_in", "excuses"), [(11, True), (12, False)])
def test_a_call_that_keeps_the_gil_is_killed_with_one_that_hangs_in_its_process(hung_in, excuses):
    hung = Call("hangs_on_a_thread", 1, "evt_1", "key", 99, hung_in, 1, 0)
    calls = [Call("holds_the_gil", 2, "evt_2", "key", at, pid, 1, 0) for at, pid in ((100, 11), (104, 13))]
    assert Strikes([], [hung, *calls], Options()).calls_allowed(calls, 1) == 1 + excuses


def test_only_a_servers_fault_excuses_a_slow_restart():
    def is_excused(victim, began):
        strikes = Strikes([Strike(victim, "freeze", began, began + 2)], [], Options())
        return strikes.is_in_the_way_of(Restart("worker", 100, 20))

    assert is_excused("postgres", 95)
    assert is_excused("redis", 110)
    assert not is_excused("postgres", 80)
    assert not is_excused("worker", 110)


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "options",
    [Options(4000, faults=16, embedded=True), Options(4000, faults=24, managed=True)],
    ids=["embedded", "managed"],
)
def test_nothing_is_lost_or_doubled_under_one_fault_of_every_kind(request, tmp_path, options):
    if not options.embedded:
        request.getfixturevalue("production")  # skips where the servers are not installed
    result = run(options, tmp_path, print)
    figures = result.figures
    assert result.passed, "\n".join(result.summary())
    assert figures["deliveries"] >= 4000
    assert figures["kinds of misbehaving handler"] == len(books.ROGUES)
    assert figures["releases that did work"] == 2
    assert all(
        figures[name]
        for name in (
            "orders rolled back",
            "large payloads",
            "runs finished",
            "runs undone",
            "branches",
            "ticks",
            "mails",
        )
    )


@slow
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("production")
def test_the_audit_fails_when_the_fence_and_the_count_of_retries_are_broken(tmp_path):
    result = run(Options(deliveries=2000, faults=1, break_fence=True, break_retries=True), tmp_path, print)
    breaches = {check.claim: check.breaches for check in result.checks}
    assert breaches["no effect exists twice"]
    too_many = breaches["no handler was called more often than retries and faults allow"]
    assert any(breach.startswith("raises_odd_attributes") for breach in too_many)
