"""One run, from starting the servers to the summary."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from celerybus.store import tables
from celerybus.store.processes import LEASE
from chaos import books
from chaos.audit import Audit, Check
from chaos.faults import PAUSE, Fault, Havoc, plan
from chaos.restarts import Restart
from chaos.stage import Stage
from harness import wait_until

_STUCK_AFTER = 120.0


@dataclass(frozen=True)
class Options:
    deliveries: int = 100_000
    faults: int = 100
    seed: int = 1
    embedded: bool = False
    break_fence: bool = False


@dataclass(frozen=True)
class Result:
    options: Options
    seconds: float
    faults: list[Fault]
    restarts: list[Restart]
    outages: list[tuple[float, float]]
    figures: dict[str, int]
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return not any(check.breaches for check in self.checks)

    def summary(self) -> Iterator[str]:
        where = "SQLite and the embedded broker" if self.options.embedded else "PostgreSQL and Redis"
        yield f"Seed {self.options.seed} on {where}, {self.seconds:.0f} s"
        victims = Counter(fault.victim for fault in self.faults)
        yield f"  faults: {len(self.faults)} ({', '.join(f'{name} {n}' for name, n in sorted(victims.items()))})"
        yield from (f"  {name}: {figure:,}" for name, figure in self.figures.items())
        yield "From a kill until the last of its deliveries had started again"
        for victim in ("child", "worker"):
            for amid, label in ((False, ""), (True, ", with a server's fault in the way")):
                took = [
                    each.took for each in self.restarts if each.victim == victim and self._amid_outage(each) == amid
                ]
                if took:
                    median, longest = statistics.median(took), max(took)
                    yield f"  {victim}{label}: median {median:.1f} s, longest {longest:.1f} s (kills: {len(took)})"
        yield "Audit"
        for check in self.checks:
            examples = f": {len(check.breaches):,} breaches, such as {check.breaches[:3]}" if check.breaches else ""
            yield f"  {'FAILED' if check.breaches else 'ok':6} {check.claim}{examples}"

    def _amid_outage(self, restart: Restart) -> bool:
        """For a lease after an outage, no worker takes another for dead."""
        ended_at = restart.killed_at + restart.took
        return any(began < ended_at and restart.killed_at < ended + LEASE for began, ended in self.outages)


def run(options: Options, folder: Path, tell: Callable[[str], None]) -> Result:
    began = time.monotonic()
    faults = plan(options.faults, options.seed, embedded=options.embedded)
    orders = -(-options.deliveries // len(books.SUBSCRIBERS))
    with ExitStack() as cleanup:
        stage = Stage(cleanup, folder, embedded=options.embedded, break_fence=options.break_fence)
        stage.start(orders / (len(faults) * PAUSE + LEASE), options.seed)
        havoc = Havoc(stage, tell)
        restarts = havoc.wreak(faults)
        tell("The faults are over; the work drains.")
        _drain(stage, orders)
        audit = Audit(stage)
        return Result(
            options, time.monotonic() - began, faults, restarts, havoc.outages, audit.figures(), audit.checks()
        )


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
