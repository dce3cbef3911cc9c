"""One run, from starting the servers to the summary."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

from celerybus.store import tables
from celerybus.store.processes import LEASE
from chaos import books
from chaos.audit import Audit, Check
from chaos.faults import Havoc
from chaos.options import Options
from chaos.plan import PAUSE, plan
from chaos.restarts import PROMISED
from chaos.result import Result
from chaos.stage import Stage
from chaos.strikes import Strikes
from chaos.traces import calls_in
from harness import wait_until

_STUCK_AFTER = 120.0


def run(options: Options, folder: Path, tell: Callable[[str], None]) -> Result:
    began, faults = time.monotonic(), plan(options)
    orders = -(-options.deliveries // len(books.SUBSCRIBERS))
    with ExitStack() as cleanup:
        stage = Stage(cleanup, folder, options)
        stage.start(orders / (len(faults) * PAUSE + LEASE))
        havoc = Havoc(stage, tell)
        restarts = havoc.wreak(faults)
        tell("The faults are over; the work drains.")
        _drain(stage, orders)

        calls = calls_in(folder)
        strikes = Strikes(havoc.strikes, calls, options)
        hindered = list(filter(strikes.is_in_the_way_of, restarts))
        plain = [restart for restart in restarts if restart not in hindered]
        slow = [restart for restart in plain if restart.took > PROMISED]
        audit = Audit(stage, calls, strikes)
        figures, checks = audit.figures(), audit.checks()
        checks.append(Check(f"with no server's fault in the way, work restarted within {PROMISED} s", slow))
        if not any(check.breaches for check in checks):  # last, since it deletes the evidence
            checks.append(audit.prune())
        evidence = [*havoc.strikes, *restarts, *(breach for check in checks for breach in check.breaches)]
        (folder / "audit.log").write_text("".join(f"{each}\n" for each in evidence))
        return Result(options, time.monotonic() - began, faults, plain, hindered, figures, checks)


def _drain(stage: Stage, orders: int) -> None:
    mended = datetime.now(UTC)
    wait_until(lambda: stage.count(books.orders) >= orders, 3600, "the remaining orders", interval=0.5)
    wait_until(lambda: stage.count(tables.ticks, tables.ticks.c.scheduled_for > mended), 120, "a tick", interval=0.5)
    for process in stage.emitters + stage.beats:
        process.stop(120)
    with suppress(TimeoutError):  # the audit names what is left
        while left := stage.unfinished():
            wait_until(lambda: stage.unfinished() < left, _STUCK_AFTER, interval=1)
    for worker in stage.workers:  # so that a late commit comes before the audit
        if not worker.running:
            raise RuntimeError(f"A worker ended by itself:\n{worker.log[-4000:]}")
        worker.stop(120)
